"""Reads a log, and the exception that came with it, into Evidence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from convmagic.logs import cleaning, tracebacks
from convmagic.logs.cleaning import blocks, unescaped, unwrapped
from convmagic.logs.convs import descriptors, hlo
from convmagic.logs.excerpt import CappedText
from convmagic.logs.finding import MessageFinder, Vocabulary
from convmagic.model import settings
from convmagic.model.endings import Ending
from convmagic.model.evidence import Conv, Evidence, Framework, LogMessage
from convmagic.model.messages import Jax, LibraryFailed, Meaning, PoolFull, PyTorch, SetupFault, Xla
from convmagic.shapes import messages
from convmagic.shapes.mismatch import Mismatch

# The first that the log bears the marks of. Old JAX was built inside TensorFlow's tree, so it comes before.
_MARKS: dict[Framework, str] = {
    "julia": "CUDNNError|.julia|CuArray|┌ Warning|julia_version|artifact installation|Out of GPU memory"
    "|, ERROR_|LoadError: ",
    "mxnet": "mxnet|MXNet|MXNET|dmlc|src/operator/|src/storage/|ErrStr:|cudnn_convolution-inl"
    "|Minimum workspace size|with workspace size of",
    "onnxruntime": "onnxruntime|ONNXRuntime|ExecutionProvider|CUDNN_FE failure",
    "torch": "CUDA out of memory.|cuDNN error: |CuDNN error: |PyTorch|CachingAllocator"
    "|DefaultCPUAllocator|find an engine",
    "jax": "jaxlib|jax.|/jax/|XlaRuntimeError|JaxRuntimeError|org_tensorflow|external/xla|xla_bridge|JAX was built",
    "tensorflow": "tensorflow|TensorFlow|local_xla|keras|OP_REQUIRES|OOM when allocating"
    "|[Op:|get convolution algorithm|No algorithm worked",
}
_WEAK_TORCH_MARKS = (
    "torch|valid cuDNN algorithm|CUDA error: |libcudnn_cnn|c10::|not implemented for '|capability sm_|ComfyUI|webui"
)
# A log of `convmagic run` ends with its card, whose steps name other frameworks and settings.
_OUR_ADVICE = re.compile(
    r"\nWhat to do(?:\n\d\. .*(?:\n(?!\d\. ).*){1,5})*?\n\d\. .*\n.*(?:\n(?:export |set |[A-Z_]+=).*)*(?=\n|$)"
    r"(?!(?:\n.*){0,4}\n\d\. )"
)
_WINDOWS = re.compile(r"\b[A-Za-z]:\\+[A-Za-z][\w .-]+\\|\.dll\b|WinError|Windows fatal")
# As a shell, a Dockerfile or %env shows it. A message that only suggests one has words before it.
_SETTING = re.compile(r"""\n(?:\$ |\+ |!|export |ENV |env: |set )*((?:[A-Z_]{4,40}=(?:"[^"\n]*"|\S*) ?){1,9})""")
_FAILURE = re.compile(r"Could not get config|[Ff]ailed|Original error|Unsupported|supported configs|conv_runner")
_END_OF_INSTRUCTION = re.compile(r"custom-call\(|backend_config=|\.cc:\d+\] |\n(?:ROOT )?%[\w.-]+ = ")
_MODULE = "******* Full HLO module"
_MOST_OF_A_MEANING = 8
_MOST_INSTRUCTIONS = 400
_MOST_ENDINGS = 20
_MOST_MODULES = 3
_LONGEST_SEQUEL = 4000
_MOST_CALLS_A_WINDOW = 1000


def read_log(log: str | Iterable[str], error: str = "", is_live: bool = False) -> Evidence:
    """`log` is the text, or its pieces. `is_live` skips the slow search for the job's system, settings and end."""
    reader = _LogReader()
    reader.read(cleaning.clean(error), in_error=True)
    for window in cleaning.windows([log] if isinstance(log, str) else log):
        window = _OUR_ADVICE.sub("", window) if "\nWhat to do\n" in window else window
        reader.read(window, in_error=False)
        if not is_live:
            reader.read_setup_and_ending(window)
    return reader.evidence()


def read_saved_log(pieces: Iterable[str]) -> tuple[Evidence, str]:
    """For a log that was saved or pasted. Also returns its text, restored and cut to a length that can be shown."""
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

    return read_log(keeping()), str(kept)


class _LogReader:
    def __init__(self) -> None:
        self._modules = 0
        self._finder = MessageFinder()
        self._messages: list[LogMessage] = []
        self._counts: Counter[Meaning] = Counter()
        self._convs: list[Conv] = []
        self._instructions: set[str] = set()
        self._marked: set[str] = set()
        self._endings: dict[str, Ending] = {}
        self._mismatch: Mismatch | None = None
        self._on_windows = self._has_traceback = False
        self._env: dict[str, str] = {}
        self._since_trouble = self._end = ""

    def read(self, text: str, in_error: bool) -> None:
        flat = text.replace("\n", " ")
        vocabulary = Vocabulary(text)
        for name, marks in (*_MARKS.items(), ("weak torch", _WEAK_TORCH_MARKS)):
            if name not in self._marked and any(vocabulary.allows(mark) and mark in flat for mark in marks.split("|")):
                self._marked.add(name)
        for message in self._finder.find(text, vocabulary, in_error):
            if self._counts[message.meaning] < _MOST_OF_A_MEANING and not any(
                _same(message, s) for s in self._messages
            ):
                self._counts[message.meaning] += 1
                self._messages.append(message)
        self._mismatch = messages.find(text) or self._mismatch
        text, _, module = text.partition(_MODULE)
        self._read_instructions(text)
        for conv in descriptors.convs_in_dumps(flat):
            self._remember(conv)
        for conv in hlo.convs_in_module(module) if self._modules < _MOST_MODULES else ():
            if any(known.name == conv.name for known in self._convs):
                self._remember(conv)
        self._modules += bool(module)

    def evidence(self) -> Evidence:
        only_torch_spoke = self._finder.libraries & {PyTorch, Xla, Jax} == {PyTorch}
        unmarked: Framework = "torch" if "weak torch" in self._marked or only_torch_spoke else "jax"
        framework = next((name for name in _MARKS if name in self._marked), unmarked)
        evidence = Evidence(framework=framework, messages=tuple(self._messages), convs=tuple(self._convs))
        # TensorFlow shares these parts of XLA, and has its own words for the rest.
        is_shared = evidence.message(SetupFault, LibraryFailed) and not evidence.message(PoolFull)
        speakers = {PyTorch, Jax} if is_shared else {PyTorch, Jax, Xla}
        return replace(
            evidence,
            is_named=bool(self._marked or self._finder.libraries & speakers),
            on_windows=self._on_windows,
            endings=tuple(self._endings.values() or tracebacks.last_words(self._end)),
            sequel=tracebacks.sequel(self._since_trouble, self._has_traceback),
            env=settings.relevant(self._env),
            mismatch=self._mismatch,
        )

    def read_setup_and_ending(self, text: str) -> None:
        """Reads where the job ran, with which settings, and how it ended."""
        for ending in tracebacks.endings(text):
            if sum(known.how == ending.how for known in self._endings.values()) < _MOST_ENDINGS:
                self._endings.setdefault(ending.line, ending)
        self._has_traceback |= "Traceback" in text
        self._on_windows |= any(word in text for word in (":\\", ".dll", "Win")) and bool(_WINDOWS.search(text))
        for line in _SETTING.findall(text) if "_" in text else ():
            self._env |= {name: value.strip("\"'") for name, value in re.findall(r'(\w+)=("[^"]*"|\S*)', line)}
        self._end, last = text, max(map(text.rfind, tracebacks.TROUBLE))
        start = text.rfind("\n", 0, max(text.rfind("\n", 0, max(last, 0)), 0)) + 1
        since = text[start:] if last > 0 else self._since_trouble + text
        if last > 0 and "\n" not in text[start:last]:
            since = "\n" + since
        is_short = len(since) < 2 * _LONGEST_SEQUEL
        self._since_trouble = since if is_short else since[:_LONGEST_SEQUEL] + since[-_LONGEST_SEQUEL:]

    def _read_instructions(self, text: str) -> None:
        for call in itertools.islice(re.finditer(r"custom-call\(", text), _MOST_CALLS_A_WINDOW):
            if len(self._instructions) >= _MOST_INSTRUCTIONS:
                return
            end = _END_OF_INSTRUCTION.search(text, call.end(), call.end() + 4000)
            tail = text[call.start() : end.start() if end else call.end() + 4000]
            head = text[max(call.start() - 260, 0) : call.start()].replace("\n", " ")
            key = head[-70:] + tail[:600]
            if key not in self._instructions:
                self._instructions.add(key)
                if conv := hlo.conv_in_line(head + tail.replace("\n", " ")):
                    self._remember(replace(conv, failed=bool(_FAILURE.search(head)) or None))

    def _remember(self, conv: Conv) -> None:
        """One conv is printed several times, with more or less detail. This keeps the most of each."""
        for at, known in enumerate(self._convs):
            if known.result == conv.result and all(
                mine == theirs
                for field in ("kind", "name", "operands", "dim_labels", "stride", "op_name")
                if (mine := getattr(conv, field)) and (theirs := getattr(known, field))
            ):
                self._convs[at] = replace(conv, **{field: value for field, value in vars(known).items() if value})
                return
        self._convs.append(conv)


def _same(a: LogMessage, b: LogMessage) -> bool:
    return (a.meaning, a.size, a.device, a.values) == (b.meaning, b.size, b.device, b.values)
