"""Tells XLA's log records from everything else on standard error."""

import re

# absl's and TensorFlow's prefixes. Python's loggers imitate the first, but name a .py file.
_PREFIX = (
    r"(?:(?P<absl>[IWEF])\d{4} [\d:.]+ +\d+|\d{4}-\d\d-\d\d [\d:.]+: (?P<tsl>[IWEF])) "
    r"(?=\S+\.(?:cc|h|cu):\d+\])"
)
_PREAMBLE = "WARNING: All log messages before absl::InitializeLog()"

# Only a record's first line has a prefix, so the others are known by their look.
# One that is missed here shows on stderr, as it would without convmagic.
_CONTINUATION = (
    r"[ \t]|\r?$|[%(}*]|=== |in \S+\(\d+\)|\S+\.(?:cc|h):\d+\s*$|Failures \(|Original error|ENTRY |HloModule "
    r"|If (?:this is caused|the cause is)|Current allocation summary|As a result, conv|To ignore this failure"
    r"|Trying algorithm|The operation took|Buffer(?:Assignment| \d)|Peak buffers|\[?Compiling module"
    r"|Convolution performance|Per-algorithm|Searched for CUDA|You can choose the search|Perhaps you meant"
    r"|Constant folding an|This isn't necessarily a bug|If you'd like to file a bug|XLA was built without"
    r"|To enable the following instructions|(?:EXECUTION|COMPILATION) FAILED|WRONG RESULTS|REDZONE"
    r"|.{0,80}(?:CUDNN_STATUS|CUDA_ERROR|RESOURCE_EXHAUSTED)"
)
_PREFIX_BEGINNING = r"[IWEF]?(?:\d[\d:. -]*(?:[IWEF] )?\S*)?$"


def match_prefix(line: str) -> re.Match[str] | None:
    return re.match(_PREFIX, line)  # compiled at first use, which keeps a millisecond out of loading


class RecordSplitter:
    """Splits a stream that arrives in arbitrary pieces."""

    def __init__(self) -> None:
        self._held = ""
        self._in_record = False

    @property
    def settled(self) -> bool:
        return not self._held and not self._in_record

    def feed(self, text: str) -> tuple[str, str]:
        """Returns (XLA's text, other text). An unfinished line waits only if it may be XLA's."""
        *lines, last = (self._held + text).split("\n")
        xla, other = self._sort([line + "\n" for line in lines])
        if self._in_record or match_prefix(last) or re.match(_PREFIX_BEGINNING, last[:200]):
            self._held = last
            return xla, other
        self._held = ""
        return xla, other + last

    def settle(self) -> tuple[str, str]:
        """The stream went quiet. XLA writes a record at once, so what follows is no part of it."""
        result = self._sort([self._held] if self._held else [])
        self._held, self._in_record = "", False
        return result

    def _sort(self, lines: list[str]) -> tuple[str, str]:
        xla: list[str] = []
        other: list[str] = []
        for line in lines:
            self._in_record = bool(
                match_prefix(line) or line.startswith(_PREAMBLE) or (self._in_record and re.match(_CONTINUATION, line))
            )
            (xla if self._in_record else other).append(line)
        return "".join(xla), "".join(other)
