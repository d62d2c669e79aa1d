"""Restarting the kernel in place, with other settings."""
