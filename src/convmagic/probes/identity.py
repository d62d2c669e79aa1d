"""Words that identify this user or machine, for a bug report to leave out."""

import getpass
import os
import platform

from convmagic.probes.attempts import attempt


def private_words() -> dict[str, str]:
    """word -> what stands in its place"""
    host = platform.node()
    words = {
        os.path.expanduser("~"): "~",
        host: "<host>",
        host.partition(".")[0]: "<host>",
        attempt(getpass.getuser) or "": "<user>",
    }
    return {word: stand_in for word, stand_in in words.items() if len(word) > 1}
