"""The fixes that a kernel offers, applies, keeps and hands over to the next kernel."""
