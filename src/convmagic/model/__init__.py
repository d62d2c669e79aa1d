"""Plain, frozen data: what is known, and what was concluded from it. Nothing here does I/O."""
