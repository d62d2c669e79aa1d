"""From a log's text to a Report."""

import itertools
from collections.abc import Iterable, Iterator

from convmagic import diagnosis
from convmagic.logs import cleaning
from convmagic.logs.cleaning import blocks, unescaped, unwrapped
from convmagic.logs.excerpt import CappedText
from convmagic.logs.reader import read_log
from convmagic.model.report import Report


def explain_pieces(pieces: Iterable[str]) -> Report:
    pieces = iter(pieces)
    first = next(pieces, "")
    pieces = itertools.chain([first], pieces)
    if cleaning.looks_like_notebook(first):
        pieces = iter([cleaning.notebook_outputs("".join(pieces))])
    # A terminal may have wrapped the log before it was escaped, or after.
    restored = blocks(unwrapped(unescaped(unwrapped(blocks(pieces)))))
    kept = CappedText()

    def keeping() -> Iterator[str]:
        for piece in restored:
            kept.append(piece)
            yield piece

    evidence = read_log(keeping())
    return diagnosis.diagnose(evidence, str(kept))
