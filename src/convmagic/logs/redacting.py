"""Keeps of a log only what strangers may read: the libraries' records and messages, and the traceback."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from convmagic.logs.cleaning import clean
from convmagic.logs.finding import Vocabulary, flattened, library_words, words
from convmagic.logs.records import continues_record
from convmagic.logs.tracebacks import in_plain_words
from convmagic.model.messages import Meaning
from convmagic.shapes import messages

_LIBRARIES = r"(?:jax|jaxlib|jax_plugins|flax|equinox|haiku|optax|torch|tensorflow|keras|mxnet|onnxruntime)"
_IN_LIBRARY = rf"-packages[\\/]{_LIBRARIES}[\\/]"
# Where a library's own text begins. What stands before it on the line is a launcher's, or a progress bar.
_RECORD = re.compile(
    r"(?:[IWEF]\d{3,4} [\d:.]+(?: +\d+)?|\b[IWEF]) \S+\.(?:cc|cpp|h|cu):\d+\]"
    rf"|\bxla_bridge\.py:\d+\]|\bjax\._src\.[\w.]+:|(?:site|dist){_IN_LIBRARY}\S+:\d+: \w*Warning:"
    r"|\[[EWF]:onnxruntime:|\bNCCL WARN |^\[[\d,]+ characters left out: convmagic"
)
_HEADING = re.compile(
    r"(?:^[\w.]+ )?Traceback \(most recent call last\):?|During handling of the above exception, another exception"
    r" occurred:|The above exception was the direct cause of the following exception:"
)
_FUNCTION = r"(?:,? in [\w.<>]+)?"  # without IPython's list of arguments, whose defaults are the user's code
_FRAME = re.compile(
    rf'File "[^"]+", line \d+{_FUNCTION}'
    rf"|^(?:File [^:]*(?::\\[^:]*)?\.py:\d+|Cell In ?\[\d+\], line \d+|Input In \[\d+\]){_FUNCTION}"
    r"|^(?:(?:[/~]|[A-Z]:\\)[^:]*\.py|<ipython-input-[\w-]+>) in [\w.<>]+"
)
_EXCEPTION = re.compile(r"(?<![\w.])((?:[a-z_]\w*\.)*[A-Z]\w*(?:Error|Exception))(?::(?: |$)|$)")
_LIBRARY_EXCEPTION = re.compile(rf"{_LIBRARIES}\.|(?:XlaRuntime|JaxRuntime|MXNet|CUDNN)Error")
_USERS_MESSAGE = re.compile(r"(?<=CpuCallback error).+")
# HLO, XLA's list of buffers, and the descriptors that PyTorch and cuDNN print.
_DUMP = re.compile(
    r"(?:%[\w.-]+ = )?\(?\b(?:pred|(?:bf|[fsuc])\d{1,3}(?:e\dm\d\w*)?)\[[\d,]*\](?:\{[\d,:]*\})?(?: %[\w.-]+)?[),]*"
    r"|\b(?:custom-call|convolution)\((?:%[\w.-]+[,)]+ ?)*"
    r"|\b(?:window=\{)?(?:size|stride|pad|[lr]hs_dilate|rhs_reversal|\w+_group_count|source_line|stack_frame_id)=[\dx_-]+[},]*"
    r"|\b(?:dim_labels=[\w>-]+|(?:custom_call_target|op_name|source_file)=\\?\"[^\"\n]*\"),?"
    r"|^\*+ Full HLO module.*|^(?:File(?:Names|Locations)|FunctionNames|StackFrames)$(?:\n\d+ (?:\".*\"|\{.*\})$)*"
    r"|^[a-z_ ]+ (?:allocation|fragmentation): [\d.]+\w*|^(?:Buffer \d+:|Size: [\d.]+\w+|Peak buffers:)$"
    r"|^(?:Limit|InUse|MaxInUse|NumAllocs|MaxAllocSize|Reserved|PeakReserved|LargestFreeBlock): \d+$"
    r"|\bKilled$|^Unsupported convs:|ConvolutionParams|\b(?:input|output|weight): \w+Descriptor"
    r"|\b(?:data_type|type|padding|stride|dilation|groups|dimA|strideA) = (?:CUDNN_\w+|\[?\d[\d, ]*\]?)"
    r"|\bfunction cudnn\w+\(\) called:|\b\w+: type=(?:cudnn\w+|CUDNN_\w+|int)[:;](?: val=[\w\[\],.]+)?",
    re.M,
)
_MESSAGE, _CERTAIN = 1, 2
_PUBLIC_PAGE = re.compile(
    r"https?://(?:(?:\w+\.)?(?:jax\.dev|onnxruntime\.ai|pytorch\.org|tensorflow\.org|nvidia\.com|openxla\.org)"
    r"|(?:jax|flax)\.readthedocs\.io|github\.com/(?:jax-ml|openxla|pytorch|tensorflow))(?:/[\w./#-]*)?"
)
_NAME = r"[^\s\\/:;,'\"`()\[\]{}<>=|*…]+"
_SOURCE = r"\.(?:pyx?|ipynb|jl|cc|cpp|cuh?|h|hpp|bc|dll|so(?:\.\d+)*)"
_PLACE = re.compile(
    r"(?P<url>\b[a-z][a-z\d+]{1,15}:///?[^\s'\"<>]*[^\s'\"<>.,)])"
    r"|(?P<layer>parameter \"\w+\" in \"[\w/]*\")"  # Flax's
    # In quotes, a path may hold anything.
    r"|(?<=['\"])(?:[A-Za-z]:|~[\w.-]*|\.\.?)?[\\/](?!job:|device:)[^'\"\n:]+(?=['\"])|(?<=File \")[^\"\n]+(?=\")"
    rf"|(?:\b[A-Za-z]:[\\/]|\\\\)(?:{_NAME}(?: {_NAME}){{0,3}}\\+|{_NAME}/|\\)*(?:{_NAME})?"
    rf"|(?<![\w)*/…>}}])(?:~[\w.-]*|\.\.?|\$\w+)?/+(?!job:|device:)(?:{_NAME}(?: (?=[A-Z]){_NAME})*/+)*{_NAME}/?"
    # A relative path looks like a layer's name, so it counts if it names a file or is a setting's value.
    rf"|(?<![\w.@+\\/…-])(?:[\w.@+-]+[\\/]+)+[\w.@+-]*\.[a-z]\w*(?:\.\d+)*|(?<=[=:])(?:[\w.@+-]+/)+[\w.@+-]*(?![\w:])"
)
_ORDINARY = re.compile(
    r"|\.|usr|local|opt|conda|bin|lib(?:32|64|device)?|x86_64-linux-gnu|wsl|dev|shm|proc|driver|version|tmp|compat"
    r"|stubs|nvvm|ptxas|python[\d.]*|(?:cuda|cudnn|nvidia)[\d._-]*"
)
_PACKAGES = re.compile(r"(?:site|dist)-packages/.*|\.julia/packages/.*")
_NATIVE_SOURCE = re.compile(
    r"(?<![^/])(?:external|tensorflow|xla|jaxlib|aten|c10|torch|onnxruntime|src/operator|src/storage)/.*\.(?:cc|cpp|h)$"
)
_HOST = re.compile(
    r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*"
    r"|(?<![\w.])(?<!==)(?<!cu1\d )(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}\d{1,3}(?!\.?\w)(?::\d+)?"
    r"|(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:){1,6}:(?:[0-9a-f]{1,4}:){0,5})[0-9a-f]{1,4}(?![\w:])"
    r"|\bGPU-[0-9a-f]{8}[0-9a-f-]*|(?<=tempfile-)[\w.-]+"
    r"|(?<![\w.%/-])(?:[a-z\d-]+\.)+(?:com|org|net|edu|gov|io|ai|cloud|local|internal|lan|corp|invalid|ac\.\w\w|de|fr|ch|ca|cn)"
    r"(?![\w(]|\.\w)(?::\d+)?"
)
# These could be the library's own words, as in "cuda:10" and "to float32".
_MAYBE_HOST = re.compile(
    rf"(?<![\w./%-])(?![\w.-]*{_SOURCE}:)[A-Za-z][\w.-]*:\d{{4,5}}\b"
    r"|(?i:(?P<before>\b(?:host ?name|host|node|peer|user)(?:: | ?= ?| (?=['\"]))['\"]?))[A-Za-z][\w.-]*"
    r"|(?P<preposition>\b(?:on|to|from|at|host|node|peer) )(?!(?:b?f|[su]|u?int|b?float|fp|sm)\d)"
    r"[a-z][a-z.-]*\d[a-z\d-]*(?:\.[a-z][a-z\d-]*)*(?![\w\[/=])"
)


class Understood(NamedTuple):
    text: str
    left_out: int  # lines, blank ones aside


def understood(log: str) -> Understood:
    """The parts of a log that are the libraries' own. Source lines go too, since the user's are private."""
    text = clean(log)
    kept, left_out = [], 0
    in_record = raised_by_library = False
    has_shape_error = messages.find(text, in_conv=True)
    for line, passage in zip(text.split("\n"), passages(text), strict=True):
        if not line:
            continue
        exception = _EXCEPTION.search(line)
        # Further along a line, or inside another, it may be a part of the user's code or message.
        alone = exception and not exception.start() and not _EXCEPTION.search(line, exception.end())
        if record := _RECORD.search(line):
            shown, in_record = line[record.start() :], True
        elif heading := _HEADING.search(line):
            shown, in_record = heading[0], False
        elif frame := _FRAME.search(line):
            shown, in_record, raised_by_library = f"  {frame[0]}", False, bool(re.search(_IN_LIBRARY, frame[0]))
        elif not passage and (ended := in_plain_words(line)):
            shown, in_record = ended, False
        elif in_record and (continues_record(line) or continues_record(f" {line}")):  # it has lost its indent
            shown = line
        elif exception and alone and (raised_by_library or _LIBRARY_EXCEPTION.match(exception[1])):
            shown, in_record, raised_by_library = line, True, False
        elif exception and has_shape_error and messages.find(line, in_conv=True):
            shown, in_record = line[exception.start() :], False
        elif exception and not exception.start():
            message = passage.removeprefix(exception[0]).strip()
            shown, in_record = f"{exception[1]}: {message or '…'}", False
        else:
            shown, in_record = passage, bool(passage)
        if shown:
            kept.append(_USERS_MESSAGE.sub(" …", shown))
        else:
            left_out += 1
    return Understood("\n".join(kept), left_out)


def passages(text: str) -> list[str]:
    """For each line of a clean text, the messages in it, with … for all else. It is empty if there are none."""
    marks = bytearray(len(text))
    for start, end, mark in sorted(_spans(text), key=lambda span: span[2]):
        marks[start:end] = bytes([mark]) * (end - start)
    lines = re.finditer("^.*", text, re.M)
    return [_passage(line[0], own) if any(own := marks[slice(*line.span())]) else "" for line in lines]


def _spans(text: str) -> Iterator[tuple[int, int, int]]:
    flat, vocabulary = flattened(text), Vocabulary(text)
    for message in (row for meaning in Meaning.every() for row in meaning.rows if vocabulary.allows(row.text)):
        for match in itertools.filterfalse(message.is_cancelled, message.pattern.finditer(flat)):
            start, end = match.span()
            # A gap in a message may hold anything, so only its ends and its values are certain.
            yield start, end, _MESSAGE if "…" in message.text else _CERTAIN
            yield start, start + len(message.literals[0].rstrip()), _CERTAIN
            yield end - len(message.literals[-1].lstrip()), end, _CERTAIN
            yield from ((*match.span(name), _CERTAIN) for name in match.re.groupindex)
    yield from ((*match.span(), _CERTAIN) for match in _DUMP.finditer(text))


def _passage(line: str, marks: bytearray) -> str:
    """Widens each message in the line, in both directions, for as long as the words are the libraries'."""
    runs: list[list[tuple[str, bool]]] = [[]]
    for token in re.finditer(r"\S+", line):
        own = marks[slice(*token.span())]
        if library_words().issuperset(words(token[0])) and not re.search(r"[^\W\d_a-zA-Z]", token[0]):
            runs[-1].append((token[0], any(own)))
        elif _CERTAIN in own:
            start, end = own.index(_CERTAIN), own.rindex(_CERTAIN) + 1
            rest = re.sub(r"[^\w.\"'].*", "…", token[0][end:])  # a message may stop short of its last word's end
            runs[-1].append(("…" * (start > 0) + token[0][start:end] + rest, True))
        else:
            runs.append([])
    parts = (" ".join(word for word, _ in run) if any(marked for _, marked in run) else "" for run in runs)
    return re.sub("…(?: *…)+", "…", " … ".join(parts)).strip()


def without_locations(text: str) -> str:
    text = _PLACE.sub(_place, text)
    text = _HOST.sub(lambda host: host[0] if _PUBLIC_PAGE.match(f"https://{host[0]}") else "<host>", text)
    return _MAYBE_HOST.sub(_host, text)


def _place(match: re.Match[str]) -> str:
    if match["layer"]:
        return match[0]
    if match["url"]:
        return match[0] if _PUBLIC_PAGE.fullmatch(match[0]) else "<address>"
    path = match[0].rstrip(".")
    return _cut(re.sub(r"[\\/]+", "/", path)) + match[0][len(path) :]


def _cut(path: str) -> str:
    """Leaves the package's own part, or else the source file and the folders that any machine has."""
    if package := _PACKAGES.search(path) or _NATIVE_SOURCE.search(path):
        tail = package[0]
    else:
        *folders, last = path.split("/")
        kept = [last] if re.search(_SOURCE + "$|^<.*>$", last) or _ORDINARY.fullmatch(last) else []
        while kept and folders and _ORDINARY.fullmatch(folders[-1]):
            kept.insert(0, folders.pop())
        tail = "/".join(kept)
    if tail:
        return path if tail == path else f"…/{tail}"
    return "/".join([*itertools.takewhile(_ORDINARY.fullmatch, path.split("/")), "…"])


def _host(match: re.Match[str]) -> str:
    before = match["before"] or match["preposition"] or ""
    known = not match["before"] and library_words().issuperset(words(match[0][len(before) :]))
    return match[0] if known else f"{before}<host>"
