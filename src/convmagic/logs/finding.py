"""Finds the table's messages in a text, and knows their words.

Searching a long log for each of hundreds of messages takes seconds. Its distinct lines, once their
numbers are gone, are usually a small part of it, and its distinct words a few kilobytes.
"""

import itertools
import re
import string
from collections.abc import Iterator
from functools import cache

from convmagic.model.evidence import LogMessage
from convmagic.model.messages import Library, Meaning, Row

_KEPT = string.ascii_letters + "\n"
_LETTERS_ONLY = bytes(ord(chr(c).lower()) if chr(c) in _KEPT else ord(" ") for c in range(256))
_LONGEST_WORD = 200
_DEVICE = re.compile(
    r"(?:on device(?: ordinal)? |gpu_(?=\d+_bfc)|device cuda:|\[(?=\d+\] failed)|\bgpu (?=\d+(?:;| has)))(\d{1,3})"
)
_QUOTE_LENGTH = 220
_LONGEST_MESSAGE = 2000
_MOST_MATCHES = 8
_MOST_TRIES = 500  # for one message in one text
# What the readers look for besides the table's messages.
_OTHER_WORDS = (
    "tensorflow keras mxnet dmlc onnxruntime julia jaxlib torch xlaruntimeerror jaxruntimeerror external "
    "traceback recent original custom call window stride pad dilate dim labels target ordinal kib mib gib true false"
)


class Vocabulary:
    def __init__(self, text: str) -> None:
        lines = set(text.encode("ascii", "replace").translate(_LETTERS_ONLY).split(b"\n"))
        self._words = set(b" ".join(lines).decode().split())
        self._joined = " ".join(word[:_LONGEST_WORD] for word in self._words if len(word) > 2)

    def allows(self, phrase: str) -> bool:
        whole, partial = _words(phrase)
        return whole <= self._words and all(word in self._joined for word in partial)


@cache
def _words(phrase: str) -> tuple[set[str], list[str]]:
    """A phrase's whole words, and those at the ends of its fixed parts, which may be parts of longer ones."""
    pieces = re.split(r"…|\{[a-z]+\}", phrase.lower())
    whole = {word for piece in pieces for word in re.findall("(?<=[^a-z])[a-z]+(?=[^a-z])", piece)}
    return whole, [word for piece in pieces for word in re.findall("[a-z]{3,}", piece) if word not in whole]


class MessageFinder:
    """Reads a log part by part. A message that an earlier part had is not looked for again."""

    def __init__(self) -> None:
        self._wanted = [(meaning, row) for meaning in Meaning.every() for row in meaning.rows]
        self.libraries: set[Library] = set()  # whose messages were found

    def find(self, text: str, vocabulary: Vocabulary, in_error: bool = False) -> list[LogMessage]:
        """Returns the messages in the text's order. The text must be clean: one space or break between words."""
        flat = flattened(text)
        hits = {
            row: list(_matches(*row, text, flat, in_error)) for row in self._wanted if vocabulary.allows(row[1].text)
        }
        self.libraries |= {row.library for (_, row), found in hits.items() if found}
        if not in_error:
            self._wanted = [row for row in self._wanted if not hits.get(row)]
        return [message for _, message in sorted(itertools.chain(*hits.values()), key=lambda hit: hit[0])]


def flattened(text: str) -> str:
    """One line in lower case. It has one character for each of the text's, so that positions hold in both."""
    return text.encode("ascii", "replace").lower().replace(b"\n", b" ").decode()


def quote(line: str, at: int = 0) -> str:
    """The part of a line around position `at`, without the logger's prefix."""
    prefix = re.search(r"\.(?:cc|h):\d+\] ", line[: at + 40])
    start = prefix.end() if prefix else 0
    if at - start > _QUOTE_LENGTH // 2:
        start = line.rfind(" ", max(at - 30, 0), at) + 1 or at
    text = line[start:].replace("[tf-allocator-allocation-error='']", "").strip()
    return text if len(text) <= _QUOTE_LENGTH else text[:_QUOTE_LENGTH] + "…"


def _matches(meaning: Meaning, row: Row, text: str, flat: str, in_error: bool) -> Iterator[tuple[int, LogMessage]]:
    first = flat.find(max(row.literals, key=len))
    if first < 0:
        return
    kept = 0
    for tries, match in enumerate(row.pattern.finditer(flat, max(first - _LONGEST_MESSAGE, 0))):
        if kept == _MOST_MATCHES or tries == _MOST_TRIES:
            return
        if row.is_cancelled(match):
            continue
        start, end = match.span()
        line_start = text.rfind("\n", max(start - 400, 0), start) + 1 or max(start - 400, 0)
        line_end = text.find("\n", end, end + 400)
        line_end = end + 400 if line_end < 0 else line_end
        device = _DEVICE.search(flat, line_start, line_end)
        values = {name: text[slice(*match.span(name))].strip(".,") for name in match.re.groupindex}
        size = None
        if "size" in values:
            size = int(float(values.pop("size")) * 1024 ** "BKMGTP".index(values.pop("unit", "B")[0].upper()))
        cited = quote(text[line_start:line_end].replace("\n", " "), start - line_start)
        kept += 1
        yield start, LogMessage(meaning, cited, size, int(device[1]) if device else None, in_error, values)


def words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


@cache
def library_words() -> frozenset[str]:
    rows = [row for meaning in Meaning.every() for row in meaning.rows]
    texts = (text for row in rows for text in (*row.literals, row.not_before or "", row.not_after or ""))
    return frozenset(words(" ".join([_OTHER_WORDS, *texts])))
