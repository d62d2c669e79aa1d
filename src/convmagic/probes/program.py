"""Recovers the program that failed, for the operand shapes and source lines that the log lacks."""

import math
import re
import time
from dataclasses import replace
from typing import Any, NamedTuple

from convmagic.logs.convs import hlo, naming, stablehlo
from convmagic.model.evidence import Conv
from convmagic.probes import compilation, exceptions, frameworks, jax_private
from convmagic.probes.attempts import attempt

_TIME_LIMIT = 0.15
_MOST_CANDIDATES = 4


class FailedProgram(NamedTuple):
    convs: list[Conv]
    allocates: int | None = None
    arguments: int | None = None


def failed_program(error: BaseException, request: int | None, on_host: bool) -> FailedProgram:
    """Raises if JAX's private parts are not as expected."""
    return _being_compiled(error) or _being_run(str(error), request, on_host) or FailedProgram([])


def same_size(size: int, request: int | None) -> bool:
    """Whether it is the size that a message gave, which rounds to three digits or so."""
    return request is not None and math.isclose(size, request, rel_tol=0.005)


def _being_compiled(error: BaseException) -> FailedProgram | None:
    # Under IPython, JAX leaves its own frames in the traceback.
    for frame, _ in reversed(exceptions.frames(error)):
        if "compil" in frame.f_code.co_name:
            for value in frame.f_locals.values():
                if type(value).__name__ == "Module" and "mlir" in type(value).__module__:
                    return FailedProgram(_convs_in(value))
    return None


def _being_run(message: str, request: int | None, on_host: bool) -> FailedProgram | None:
    named = re.search(r"executable_name='([^']*)'", message)
    if frameworks.jax_has_started() is False:
        return None
    clients = frameworks.jax_clients()
    backend = clients["cpu"] if on_host or "cuda" not in clients else clients["cuda"]
    deadline = time.monotonic() + _TIME_LIMIT
    by_name, by_size = [], []
    for executable in backend.live_executables():  # newest first
        stats = executable.get_compiled_memory_stats()
        allocates = stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes
        if not named and (request is None or allocates < request * 0.99):
            continue
        module = executable.hlo_modules()[0]
        if not named or module.name == named[1]:
            text = module.to_string()
            by_name.append((text, (allocates, stats.argument_size_in_bytes)))
            if any(same_size(size, request) for size in _buffer_sizes(stats, text)):
                by_size.append(by_name[-1])
        if time.monotonic() > deadline or len(by_size) == _MOST_CANDIDATES:
            break
    forgotten, sure = ([], False) if by_size else _forgotten(named and named[1], request)
    matches = by_size or (by_name[:1] if named and not sure else [])
    if not matches and not forgotten:
        return None
    programs = dict.fromkeys([*(_convs_of(text, on_host) for text, _ in matches), *forgotten])
    convs = [conv for program in programs for conv in program]
    if len(matches) + len(forgotten) == 1 and len(convs) == 1 and convs[0].bytes * 2 >= (request or math.inf):
        convs = [replace(convs[0], failed=True)]
    return FailedProgram(convs) if forgotten else FailedProgram(convs, *min(sizes for _, sizes in matches))


def _forgotten(name: str | None, request: int | None) -> tuple[list[tuple[Conv, ...]], bool]:
    """The convs of the newest program that JAX has dropped and that may be the one, and whether its size says so."""
    dropped = [
        tuple(stablehlo.convs_in_module(program.text))
        for program in reversed(list(compilation.recent))
        if program.module() is None and (name is None or same_name(program.name, name))
    ]
    by_size = [convs for convs in dropped if any(same_size(conv.result.bytes, request) for conv in convs)]
    return by_size[:1] or (dropped[:1] if name else []), bool(by_size)


def same_name(a: str, b: str) -> bool:
    """Whether two names are one program's. JAX and XLA punctuate them differently."""
    return re.findall(r"[^\W_]+", a) == re.findall(r"[^\W_]+", b)


def recent_convs() -> list[Conv]:
    """The convs of the newest compiled programs."""
    deadline, convs = time.monotonic() + _TIME_LIMIT, []
    for client in frameworks.jax_clients().values():
        for executable in client.live_executables():
            if time.monotonic() > deadline:
                break
            convs += hlo.convs_in_module(executable.hlo_modules()[0].to_string())
    return convs


def _convs_of(compiled: str, on_host: bool) -> tuple[Conv, ...]:
    if written := attempt(_as_written, compiled):
        return tuple(written)
    # For the CPU, XLA transposes a gradient's operands until its axes can no longer be told.
    return tuple(c for c in hlo.convs_in_module(compiled) if not (on_host and naming.is_gradient(c.op_name)))


def _as_written(compiled: str) -> list[Conv] | None:
    """The convs as the user wrote them, from JAX's cache. XLA rearranges convs and turns some into matmuls."""
    header = compiled.partition("\n")[0]
    name = re.findall(r"HloModule ([^,]+)", header)[0]
    cache = jax_private.find("_cached_compilation")
    modules = {id(module): module for key in cache.cache_keys() if (module := key[0]()) is not None}.values()
    named = [module for module in modules if same_name(compilation.module_name(module), name)]
    if len(named) > 1:
        signature = hlo.shapes(header.partition("entry_computation_layout")[2])
        named = [module for module in named if stablehlo.shapes(_main_type(module)) == signature]
    return _convs_in(named[0]) if named else None


def _main_type(module: Any) -> str:
    """The signature of the main function, which need not be a module's first symbol."""
    main = next(op for op in module.body.operations if op.attributes["sym_name"].value == "main")
    return str(main.attributes["function_type"])


def _convs_in(module: Any) -> list[Conv]:
    return stablehlo.convs_in_module(compilation.module_text(module))


def _buffer_sizes(stats: Any, text: str) -> list[int]:
    """A program allocates each output by itself, and its temporaries as one block."""
    outputs = text.partition("\n")[0].partition(")->")[2]
    return [stats.temp_size_in_bytes, *(shape.bytes for shape in hlo.shapes(outputs))]
