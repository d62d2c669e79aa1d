"""Finds how jobs ended, whoever says so: an exception with its frames, a signal, or a fall back to the CPU."""

import itertools
import re
from collections.abc import Iterator

from convmagic.logs.finding import quote
from convmagic.model.endings import Ending, Frame, How, Sequel

# What a progress bar, a launcher or a log collector puts before a line's own words.
_BEFORE = r"(?:.{0,300}?(?:\] ?|(?:[|>):]|\d\d|\dZ|\bstd(?:err|out)(?: F)?|\b(?:ERROR|INFO|WARNING)) ))??"
_STATUS = "(?i:(?:exit|return|terminat)(?:ed with)? ?(?:code|status))"


def _signal(messages: str, names: str, numbers: str, others: str = "(?!)") -> re.Pattern[str]:
    """A line in which a shell, a launcher or a debugger says that a job got one of these signals."""
    by_shell = (
        rf"{_BEFORE}(?:{messages})(?:: \d+)?(?: \(core dumped\))?$"
        rf"|.{{0,300}} line \d{{1,6}}: \d{{1,9}} (?:{messages})\b"
        rf"|(?:zsh: |[+-] )?(?:\d{{1,9}} )?(?i:{messages}) .{{0,200}}(?:python|\.py|\.sh)"
    )
    exits = "|".join(f"-{number}|{128 + int(number)}" for number in numbers.split())
    by_name = (
        rf"(?i:signal\W{{0,4}}\d{{0,2}}\W{{0,3}}|Signals\.|\*\*\* |(?:killed|terminated) (?:by|with) )SIG(?:{names})\b"
    )
    by_number = rf"(?i:on|by|with|caught|received|signal:.{{1,30}}\() ?(?:signal )?\(?(?:{numbers.replace(' ', '|')})"
    by_status = rf"{_STATUS}\W{{1,3}}?(?:{exits})\b(?:\W{{0,3}}$| \(|\. )"
    return re.compile(rf"{by_shell}|.{{0,400}}?(?:{by_name}|(?=.{{0,12}}signal){by_number}\b|{by_status}|{others})")


_FATAL = (
    r"(?:\bF\d{4} [\d:.]+ +\d+|: F|^F) \S+\.(?:cc|h):\d+\]|LLVM ERROR: |Fatal Python error: |terminate called "
    r"|\(core dumped\)|Windows fatal exception|(?i:code\W{1,3}(?:-10737\d{5}|32212\d{5}|0xc0000\w{3}))"
    r"|[Kk]ernel (?:died|crashed|appears to have died)|session crashed|KernelRestarter: restarting"
)
_CRASHES = "Segmentation fault|Bus error|Illegal instruction|Floating point exception|Aborted|Abort trap"
_NO_GPU = (
    r"(?:\bno (?:\w+ )?(?:gpus?|cuda)\b|\b(?:gpus?|cuda)\b.{0,30}\b(?:not |un)(?:available|found|detected|usable))"
)
_SAID: dict[How, re.Pattern[str]] = {
    "kill": _signal("Killed", "KILL", "9"),
    "crash": _signal(_CRASHES, "SEGV|BUS|ILL|ABRT|FPE", "4 6 7 8 11", _FATAL),
    "stop": _signal("Terminated|Hangup", "TERM|HUP", "15"),
    "fallback": re.compile(
        r"(?i)(?!.*(?:\bmps\b|operator|print\(|\bif )).{0,300}?"  # neither one operation, nor source code
        rf"(?:{_NO_GPU}.{{0,80}}\b(?:us|run|fall|default|switch).{{0,30}}\bcpu\b"
        r"|\bfall(?:ing|s|en)? ?back (?:to|on) (?:the )?cpu\b|not able to use (?:the )?gpu|gpu available: false"
        r"|\bno (?:gpus?|accelerator) (?:is |was )?(?:detected|found)|\bcuda is not available)"
    ),
}
_EXCEPTION = re.compile(
    rf"{_BEFORE}(?:E )?((?:\w{{1,40}}\.){{0,6}}[A-Z]\w{{0,60}}(?:Error|Exception):"
    r"(?! ?\d*\.\d+$) ?.{1,400}|MemoryError\b)"  # MeanAbsoluteError: 0.03 is a metric
)
# Only a line with one of these is worth the patterns' time.
_TELLING = (
    "Error|Exception|illed|KILL|ignal|SIG|ode|tatus|ault|us error|llegal ins|oating point|Abort|abort|Terminated|Hangup"
    "|dumped|ERROR: |Fatal|fatal|terminate| F |\nF |F0|F1|died|crashed|Restarter|CPU|cpu|GPU|CUDA is|accelerator"
)
_COMPLAINT = re.compile(r"(?i)(?!.*warn).*(?:error:|\bfailed\b|\bfatal\b|out of memory|unsupported|not supported)")
# Python's own form, and IPython's two.
_FRAME = re.compile(r'(?:File "([^"\n]+)", line \d+,|\nFile (\S+):\d+,|\n(\S+\.py)) in ([\w.<>]+)')
_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_MOST_LINES = 20  # for each telling word, at either end of the text
_MOST_FRAMES = 40
_LONGEST_TRACEBACK = 20_000
_LONGEST_LINE = 800

TROUBLE = ("out of memory", "Out of memory", "EXHAUSTED", "Error", "rror: ", "reduce memory", "OOM", "Traceback")
_STEP = re.compile(r"(?im)^(?!wandb|File |.*(?:it/s|s/it)).{0,200}?\b(?:loss|acc|accuracy|reward)\W{1,3}\d")
_FINISH = re.compile(r"(?im)^(?!File ).{0,200}?\b(?:done|finished|completed?|success\w*|written|saved|took|executed)\b")
_CATCH = re.compile(
    r"(?i)\b(?:(?:retry\w*|trying again) (?:with|at|using)|caught|halving|reducing|falling back|skipping)\b"
)


def endings(text: str) -> Iterator[Ending]:
    """Each exception, signal or fall back to the CPU in a clean text, which begins with a line break."""
    after = 0
    for start in _telling_lines(text):
        line = text[start : start + _LONGEST_LINE].partition("\n")[0]
        how = _how(line)
        if raised := _EXCEPTION.match(line):
            found = _FRAME.findall(text, max(after, start - _LONGEST_TRACEBACK), start)
            frames = (Frame(_short("".join(files)), function) for *files, function in found[-_MOST_FRAMES:])
            yield Ending(quote(raised[1]), tuple(frames), how or "exception")
            after = start + len(line)
        elif how:
            yield Ending(quote(line), how=how)


def in_plain_words(line: str) -> str | None:
    """How that line says that the job ended, in words that give nothing away."""
    if (how := _how(line[:_LONGEST_LINE])) == "crash":
        return named[0] if (named := re.search(_CRASHES, line)) else "Fatal Python error: a crash"
    return how and {"kill": "Killed", "stop": "Terminated", "fallback": "Falling back to CPU"}[how]


def _how(line: str) -> How | None:
    return next((how for how, pattern in _SAID.items() if pattern.match(line)), None)


def last_words(text: str) -> Iterator[Ending]:
    """A complaint at a log's end, which may be an exception's message without its name."""
    lines = text[-3 * _LONGEST_LINE :].strip().split("\n")[-2:]
    return (Ending(quote(line), how="complaint") for line in lines if _COMPLAINT.match(line))


def sequel(text: str, has_traceback: bool) -> Sequel | None:
    """Whether the job went on after its last trouble. `text` begins one line before that trouble.

    Steps after a traceback prove nothing by themselves: standard output comes late, and a script has a next command.
    """
    lines = text.rstrip().split("\n")
    steps, has_finished = len(_STEP.findall("\n".join(lines[2:]))), _FINISH.search("\n".join(lines[2:][-3:]))
    is_caught = _CATCH.search("\n".join(lines[:4]))
    if (steps or has_finished) if is_caught else (steps > 1 and has_finished and not has_traceback):
        return "recovered"
    return "went on" if steps or _FINISH.search("\n".join(lines[2:])) else None


def _telling_lines(text: str) -> list[int]:
    def places(word: str, backwards: bool) -> Iterator[int]:
        at = text.rfind(word) if backwards else text.find(word)
        while at >= 0:
            yield (start := text.rfind("\n", 0, at + 1) + 1)
            at = text.rfind(word, 0, start) if backwards else text.find(word, text.find("\n", at + 1) % (len(text) + 1))

    searches = (places(word, backwards) for word in _TELLING.split("|") for backwards in (False, True))
    return sorted({start for search in searches for start in itertools.islice(search, _MOST_LINES)})


def _short(path: str) -> str:
    path = path.replace("\\", "/")
    return _PACKAGES.sub("", path) if _PACKAGES.match(path) else path.rpartition("/")[2]
