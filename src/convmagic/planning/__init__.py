"""Traces a call without running it, and plans its memory and its batch."""


class CallError(ValueError):
    """The call cannot be planned as it was typed. The message is one line for the user."""
