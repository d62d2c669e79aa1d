"""Sizes, counts and versions as people write them."""

import math
import re
from collections.abc import Sequence
from numbers import Real

from packaging.version import InvalidVersion, Version

MIB = 2**20
GIB = 2**30


def size(count: float | None, finer: int = 0) -> str:
    if count is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(count) < 1023.5 or unit == "PiB":
            break
        count /= 1024
    digits = 0 if unit == "B" else (count < 100) + finer
    return f"{count:.{digits}f}".removesuffix(".0") + f" {unit}"


def sizes_apart(*counts: int) -> list[str]:
    """The sizes in words, with up to three more digits if it takes those to tell them apart."""
    choices = ([size(count, finer) for count in counts] for finer in range(4))
    return max(choices, key=lambda texts: len(set(texts)))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f}".removesuffix(".0") + " h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('x') else 's'}"


def listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def release(version: str | None, count: int = 3) -> tuple[int, ...]:
    """(0, 4, 30) for "0.4.30+cuda12", and () for an unknown version."""
    try:
        return Version(version or "").release[:count]
    except InvalidVersion:
        return ()


def parse_size(amount: object) -> int:
    """From bytes, or from text such as "12GiB" or "500 MB"."""
    if isinstance(amount, str) and (found := re.fullmatch(r"(?i)\s*(\d+\.?\d*)\s*(?:([kmgt])(i?)b?|b)?\s*", amount)):
        power = " kmgt".index((found[2] or " ").lower())
        amount = float(found[1]) * (1024 if found[3] else 1000) ** power
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 1024 <= float(amount) < math.inf:
        raise ValueError(f'{amount!r} is no amount of memory; give bytes, or a size with its unit, such as "12GiB"')
    return int(float(amount))
