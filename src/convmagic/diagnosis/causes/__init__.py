"""One file for each cause, and nothing else. `diagnosis` finds them by looking here."""
