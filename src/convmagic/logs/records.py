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
    r"\s*(?:ROOT )?%[\w.-]+ [=(]|\([\w.-]+: \S+\[|\([\w.-]+: \(|\(\) -> |\}(?:[,.] |\s*$)"  # HLO
    r"|\*\*\* (?:Check|Begin|End|SIG)|\*{32}\s*$|\s+@ +(?:0x|\.\.\.)|\s+Profiling failure|=== Source Location"
    r"|in \S+\(\d+\)|\S+\.(?:cc|h):\d+\s*$|Failures \(|Original error|ENTRY |HloModule "
    r"|If (?:this is caused|the cause is)|Current allocation summary|As a result, conv|To ignore this failure"
    r"|Trying algorithm|The operation took|Buffer(?:Assignment| \d)|Peak buffers|\[?Compiling module"
    r"|Convolution performance|Per-algorithm|Searched for CUDA|You can choose the search|Perhaps you meant"
    r"|Constant folding an|This isn't necessarily a bug|If you'd like to file a bug|XLA was built without"
    r"|To enable the following instructions|(?:EXECUTION|COMPILATION) FAILED|WRONG RESULTS|REDZONE"
)
_NAMES_A_STATUS = r".{0,80}(?:CUDNN_STATUS|CUDA_ERROR|RESOURCE_EXHAUSTED)"
# Anyone may write an indented or a blank line, so those are XLA's only where it has led up to them.
_LIST_FOLLOWS = (":", "{", "stack trace ***")
_PARAGRAPHS_FOLLOW = "slow_operation_alarm"
_PREFIX_BEGINNING = r"[IWEF]?(?:\d[\d:. -]*(?:[IWEF] )?\S*)?$"


def match_prefix(line: str) -> re.Match[str] | None:
    return re.match(_PREFIX, line)  # compiled at first use, which keeps a millisecond out of loading


def continues_record(line: str) -> bool:
    return bool(re.match(_CONTINUATION, line))


class RecordSplitter:
    """Splits a stream that arrives in arbitrary pieces."""

    def __init__(self) -> None:
        self._held = ""
        self._in_record = self._in_list = self._blank_may_follow = False

    @property
    def settled(self) -> bool:
        return not self._held and not self._in_record

    def feed(self, text: str) -> tuple[str, str]:
        """Returns (XLA's text, other text). An unfinished line waits only if it may be XLA's."""
        *lines, last = (self._held + text).split("\n")
        xla, other = self._sort([line + "\n" for line in lines])
        if match_prefix(last) or (not _redraws(last) and (self._in_record or re.match(_PREFIX_BEGINNING, last[:200]))):
            self._held = last
            return xla, other
        self._held, self._in_record = "", False
        return xla, other + last

    def settle(self) -> tuple[str, str]:
        """The stream went quiet. XLA writes a record at once, so what follows is no part of it."""
        self._in_list = self._blank_may_follow = False
        result = self._sort([self._held] if self._held else [])
        self._held, self._in_record = "", False
        return result

    def _sort(self, lines: list[str]) -> tuple[str, str]:
        xla: list[str] = []
        other: list[str] = []
        for line in lines:
            (xla if self._takes(line) else other).append(line)
        return "".join(xla), "".join(other)

    def _takes(self, line: str) -> bool:
        if match_prefix(line) or line.startswith(_PREAMBLE):
            self._in_record, self._in_list = True, line.rstrip().endswith(_LIST_FOLLOWS)
            self._blank_may_follow = self._in_list or _PARAGRAPHS_FOLLOW in line
            return True
        if not self._in_record:
            return False
        if line.isspace():
            taken, self._blank_may_follow = self._blank_may_follow, False
            return taken
        listed = self._in_list and line[0] in " \t"
        known = listed or continues_record(line) or bool(re.match(_NAMES_A_STATUS, line))
        self._in_record = known and not _redraws(line)
        self._in_list, self._blank_may_follow = listed or line.rstrip().endswith(_LIST_FOLLOWS), True
        return self._in_record


def _redraws(line: str) -> bool:
    """Whether the line overwrites itself. A progress bar does that, and XLA never does."""
    return "\r" in line.rstrip("\r\n")
