"""The compiler: reads a jitted call's program, works out its memory, and rewrites it to need less."""


class CallError(ValueError):
    """The call cannot be checked as it was typed. The message is one line for the user."""
