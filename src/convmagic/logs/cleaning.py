"""Undoes what happens to a log on its way to us: colours, quoting, prefixes, escapes, wrapping and notebooks.

Lines of one length prove nothing, since logs repeat themselves and mail wraps between words. So a width counts only
if lines of that length end inside a library's word, a number or a name. Those are also the cuts that would mislead.
"""

import html
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from convmagic.logs.finding import library_words

COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
LINE_PREFIX = (
    r"\[(?:rank ?|default)?\d{1,5}(?:,\d{1,5})?\](?:<std(?:err|out)>)?:?(?! Failed)"  # ranks, not XLA's devices
    r"|rank ?\d{1,5}:"
    r"|\(\w{0,40} ?pid=\d{1,9}[^)\n]{0,40}\)"  # Ray
    r"|\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?\]?:?(?= )"
)
# Mail, Markdown and Julia quote with single characters. The look-ahead only saves time.
_LINE_BREAK = re.compile(rf"\n(?=[^a-qs-zA-Z])(?:[\s>│┌└|]+|{LINE_PREFIX})+")
_COMPOSE_PREFIX = re.compile(r"\n[\w.-]{1,40} {1,9}\| ")
_SLURM_RANK = re.compile(r"\n *\d{1,5}: ")
_CHUNK = 2**20
_OVERLAP = 2**13  # more than any message or instruction that is read
_BLOCK = 2**20
_ENTITY = re.compile(r"&#?\w{2,8};")  # without its semicolon, as in cuCtxGetCurrent(&current), it is C
_ESCAPE = r"""\\(?:[\\'"/nrtbf]|x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U[0-9a-f]{8})"""
_TELLING = re.compile(r"\\[n']")
# It may lack its end, which a paste or a block cut off. A Windows path in quotes only looks like one.
_STRING = re.compile(
    r"""(?<![^\s(\[{=:,])(?P<opening>b?(?P<quote>['"]))(?![A-Za-z]:\\[^\\])"""
    rf"""(?P<body>(?:[^\\'"\n]+(?![^\\'"\n])|{_ESCAPE}|(?!(?P=quote))['"])*)(?P<closing>(?P=quote)|$)""",
)
_NARROWEST, _WIDEST = 30, 500
_NEW_LINE = re.compile(
    rf"(?:{LINE_PREFIX}) |[IWEF]\d{{4}} \d\d:|[IWEF] \S+/\S+\.cc:|Traceback \(|  File \"|  +[A-Z%^~]|    |[>│┌└]+ |```"
    r"|(?:jax|jaxlib|torch|tensorflow)\.[\w.]+: |(?:Runtime|Value|Type)Error: |%[\w.-]+ = |=== |Original error"
    r"|Trying algorithm|/\S+\.py:\d+: "
)
_INSIDE_A_TOKEN = re.compile(
    r"[\w\]][_(\[{=/\\$-]\n[\w\"{(%>.]|[\w)\]}]\n(?:[_:;,)\]]|[.=-]\w|=[{\"])"  # where no line ends, or begins
    r"|\d[.,]?\n\d+(?:[.,]\d|[,)\]}x]|\.?$|\.? (?:[KMGT]iB|bytes|but)|s\b)|\d\.?\n\d*[KMGT]i?B?\b"  # in a number
    r"|[_/\\-]\.?\w*\n(?:[a-z\d]*[_=/\\]|[a-z\d]*\.(?:so|cc|py)\b)|[a-z]\.\n(?:so|cc|py|dll)\b"  # in a flag or a file
    r"|[{\[][^\s}\]]*\n[^\s{\[]*[}\]]|=\"[^\s\"]*\n\S|labels=[\w>-]*\n[bfio\d]|[})]\n custom-call"  # in HLO
    r"|\b[bfsuc]\w{0,3}\n\w{0,3}\[\d|\]\n\{\d|call\n\("
)
_ESCAPED_BREAK = re.compile(r"\\n(?![a-z])")
_OPEN_STRING = re.compile(r"""b?['"].*\\n[^'"]*$""")
_HALVES = re.compile(r"(?<![a-z])([a-z]+)\n([a-z]+)")
_DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)


def clean(text: str) -> str:
    """Leaves one space or one line break between words, and nothing before a line's own text."""
    if "\x1b" in text:
        text = COLOUR_CODE.sub("", text)
    text = text.replace("\r", "\n").replace("\t", " ").replace("\xa0", " ").replace("\ufffd", " ")
    text = "\n" + text
    # A wrapped line may begin like this by chance, so it is a prefix only if most lines have it.
    if len(_SLURM_RANK.findall(text, 0, 20_000)) > len(re.findall(r"\n.", text[:20_000])) / 2:
        text = _SLURM_RANK.sub("\n", text)
    if " | " in text:
        text = _COMPOSE_PREFIX.sub("\n", text)
    text = _LINE_BREAK.sub("\n", text)
    return re.sub("  +", " ", text).replace(" \n", "\n")


def windows(pieces: Iterable[str]) -> Iterator[str]:
    """Clean, overlapping parts of a log, so that memory does not grow with it."""
    tail = ""
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK):
            raw = tail + piece[start : start + _CHUNK]
            yield clean(raw)
            tail = raw[-_OVERLAP:]


def looks_like_notebook(start: str) -> bool:
    return bool(re.match(r'\s*\{\s*"(?:cells|metadata|nbformat\w*)"\s*:', start))


def notebook_outputs(text: str) -> str:
    """What a saved notebook's cells printed. Anything that is no notebook comes back as it is."""
    # Not with nbformat, which takes seconds to import and refuses a notebook that someone has trimmed.
    try:
        cells = json.loads(text)["cells"]
        return "\n".join(_output_text(output) for cell in cells for output in cell.get("outputs", []))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return text


def _output_text(output: dict) -> str:  # type: ignore[type-arg]
    if output["output_type"] == "error":
        return "\n".join([*output["traceback"], f"{output['ename']}: {output['evalue']}"])
    if output["output_type"] == "stream":
        return "".join(output["text"])
    page = "".join(output.get("data", {}).get("text/html", ""))
    logs = re.findall(r'<pre tabindex="0"[^>]*>(.*?)</pre>', page, re.S) if "cm-" in page else []
    return html.unescape("\n".join(logs))  # convmagic's own outputs hold the log that they replaced


def blocks(pieces: Iterable[str]) -> Iterator[str]:
    """The same text in parts of bounded size, each ending where no escape can be cut in two."""
    held = ""
    for piece in pieces:
        for start in range(0, len(piece), _BLOCK):
            held += piece[start : start + _BLOCK]
            while len(held) > _BLOCK:
                end = held.rfind("\n", 0, _BLOCK) + 1 or held.rfind(" ", 0, _BLOCK) + 1 or _BLOCK
                yield held[:end]
                held = held[end:]
    yield held


def unescaped(pieces: Iterable[str]) -> Iterator[str]:
    still_open = ""
    for block in blocks(pieces):
        lines = (still_open + _ENTITY.sub(lambda entity: html.unescape(entity[0]), block)).split("\n")
        *_, last = None, *_STRING.finditer(lines[-1] if _is_escaped(lines[-1], True) else "")
        still_open = last["opening"] if last and not last["closing"] else ""
        alone = not any(lines[1:])
        yield "\n".join(_STRING.sub(_text, line) if _is_escaped(line, alone) else line for line in lines)


def _is_escaped(line: str, alone: bool) -> bool:
    return ("\\" in line and bool(_TELLING.search(line))) or (alone and line.startswith(("'", '"', "b'", 'b"')))


def _text(string: re.Match[str]) -> str:
    body, before, after = string["body"], string.start() > 0, string.end() < len(string.string)
    if (before or after) and not (" " in body and _TELLING.search(body)):
        return string[0]
    # What stands beside the string is no part of its first or last line.
    return "\n" * before + _decoded(body, string["opening"][0] == "b") + "\n" * after


def _decoded(body: str, is_bytes: bool) -> str:
    body = re.sub(r"(\\\\)|\\(/)", r"\1\2", body) if "\\/" in body else body  # JSON's one escape that Python lacks
    text = body.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    return text.encode("latin-1" if is_bytes else "utf-8", "replace").decode("utf-8", "replace")


def unwrapped(blocks: Iterable[str]) -> Iterator[str]:
    held, width = "", 0
    for block in blocks:
        lines = (held + block).replace("\r\n", "\n").split("\n")
        width = _width(lines)
        if sum(map(len, lines[-2:])) > 2 * _WIDEST:  # no terminal's, and it may have no end
            yield _joined(lines, width) + lines[-1]
            held = ""
        else:  # the last whole line waits until the next one is whole too
            yield _joined(lines[:-1], width)
            held = "\n".join(lines[-2:])
    lines = held.split("\n")
    yield _joined(lines, width) + lines[-1]


def _width(lines: list[str]) -> int:
    """The width that the lines were wrapped at, or 0. A few may be longer, as the prose around a paste is."""
    longer = 0
    for width, count in sorted(Counter(map(len, lines)).items(), reverse=True):
        if _NARROWEST <= width <= _WIDEST and count > longer:
            breaks = {pair for pair in itertools.pairwise(lines) if len(pair[0]) == width}
            if sum(itertools.starmap(_vote, breaks)) > longer:
                return width
        longer += count
    return 0


def _vote(line: str, following: str) -> int:
    """1 for a cut inside a word, -1 for a break between two words, and 0 if it could be either."""
    if not _may_go_on(line, following):
        return 0
    if _OPEN_STRING.match(line):
        return 1
    around = f"{line[-30:]}\n{following[:30]}"
    if halves := _HALVES.search(around.lower()):
        known = library_words()
        if halves[1] + halves[2] in known:
            return 1
        if re.search(r"(?<!\S)[A-Za-z]+\n[A-Za-z]+(?!\S)", around) and known.issuperset(halves.groups()):
            return -1
    return bool(_INSIDE_A_TOKEN.search(around))


def _may_go_on(line: str, following: str) -> bool:
    if "\\n" in line and _ESCAPED_BREAK.search(line):  # the repr of a log is one line
        return True
    if line.endswith("  ") or _NEW_LINE.match(following):
        return False
    end = line.find(" ", 2, 24) + 1  # a logger begins each of its lines alike
    if not end or following[end - 1 : end] != " ":
        return True
    return line[:end].translate(_DIGITS_ALIKE) != following[:end].translate(_DIGITS_ALIKE)


def _joined(lines: list[str], width: int) -> str:
    """Joins all but the last line, with no line break where a terminal had wrapped one."""
    if not width:
        return "\n".join([*lines[:-1], ""])
    glue = {width: "", width - 1: " "}  # copying trims a space at the edge
    return "".join(
        line + (glue[len(line)] if len(line) in glue and following and _may_go_on(line, following) else "\n")
        for line, following in itertools.pairwise(lines)
    )
