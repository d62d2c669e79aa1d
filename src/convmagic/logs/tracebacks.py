"""Finds how jobs ended: each exception's line with the frames before it, a crash in native code, or a kill."""

import itertools
import re
from collections.abc import Iterator

from convmagic.logs.finding import quote
from convmagic.model.endings import Ending, Frame


def _reported(message: str) -> str:
    """The line in which a shell or a launcher says that a job got this signal. Cleaning has taken a job's [1]."""
    before = r"(?:.{0,300}(?:\] ?|tasks? [\d,-]+: ))?"  # a progress bar's unfinished line, or Slurm's words
    alone = rf"{before}{message}(?:: \d+)?(?: \(core dumped\))?"
    by_script = rf"\S{{1,200}} line \d{{1,6}}: \d{{1,9}} {message}\b.{{0,400}}"
    with_command = rf"(?:zsh: |[+-] )?(?:\d{{1,9}} )?(?i:{message}) .{{0,200}}(?:python|\.py|\.sh).{{0,400}}"
    return rf"(?:{alone}|{by_script}|{with_command})(?=\n|$)"


KILLED = re.compile(rf"{_reported('Killed')}|.{{0,120}}\b[Ee]xit(?:ed with)? [Cc]ode:? 137\b\W{{0,3}}(?=\n|$)")
SIGNALS = "(?:Segmentation fault|Bus error|Illegal instruction)"
_EXCEPTION = r"(?:E )?((?:\w{1,40}\.){0,6}[A-Z]\w{0,60}(?:Error|Exception): ?.{1,400}|MemoryError\b)"
_FATAL_RECORD = r"(?:F\d{4} [\d:.]+ +\d+|[\d-]+ [\d:.]+: F) \S+\.(?:cc|h):\d+\]"
_IN_GDB = r"(?:Thread .{1,40}|Program) received signal SIG(?:SEGV|BUS|ILL|ABRT)"
_CRASH = rf"((?:{_FATAL_RECORD}|LLVM ERROR: |Fatal Python error: |{_IN_GDB}).{{0,400}})"
_ENDING = re.compile(rf"\n(?:{_EXCEPTION}|{_CRASH})")
# Several times slower, so it is only for a text that has one of these.
_SIGNAL_WORDS = ("illed", "ode 137", "ode: 137", "egmentation fault", "us error", "llegal instruction")
_ENDING_OR_SIGNAL = re.compile(rf"\n(?:{_EXCEPTION}|{_CRASH}|({_reported(SIGNALS)})|{KILLED.pattern})")
# Python's own form, and IPython's two.
_FRAME = re.compile(r'\n(?:File "([^"\n]+)", line \d+,|File (\S+):\d+,|(\S+\.py)) in ([\w.<>]+)')
_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_MOST_ENDINGS = 200
_MOST_FRAMES = 40
_LONGEST_TRACEBACK = 20_000


def endings(text: str) -> Iterator[Ending]:
    """`text` is cleaned, so that each line begins with its own words."""
    start, ending = 0, _ENDING_OR_SIGNAL if any(word in text for word in _SIGNAL_WORDS) else _ENDING
    for match in itertools.islice(ending.finditer(text), _MOST_ENDINGS):
        found = _FRAME.findall(text, max(start, match.start() - _LONGEST_TRACEBACK), match.start())
        frames = (Frame(_short("".join(files)), function) for *files, function in found[-_MOST_FRAMES:])
        if match[1]:
            yield Ending(quote(match[1]), tuple(frames))
        else:
            yield Ending(quote(match[0][1:]), how="crash") if match.lastindex else Ending("Killed", how="kill")
        start = match.end()


def _short(path: str) -> str:
    path = path.replace("\\", "/")
    return _PACKAGES.sub("", path) if _PACKAGES.match(path) else path.rpartition("/")[2]
