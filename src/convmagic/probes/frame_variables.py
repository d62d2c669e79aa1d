"""Reads a traceback's variables. It looks only into dictionaries, so that none of the user's code runs."""

import ast
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from convmagic.model.convs import Place
from convmagic.probes.references import package_of

Entry = tuple[FrameType, int]
_ARRAY_PACKAGES = ("jax", "jaxlib", "numpy", "torch")
_MODULE_PACKAGES = ("flax", "equinox", "haiku", "torch")
_MOST_MODULES = 20_000


def shape_and_dtype(value: Any) -> tuple[tuple[int, ...], str] | None:
    if package_of(type(value)) not in _ARRAY_PACKAGES or not hasattr(type(value), "shape"):
        return None
    return tuple(map(int, value.shape)), str(value.dtype).removeprefix("torch.")


def attributes(value: Any) -> dict[Any, Any]:
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    for store in ("_parameters", "_buffers", "_modules"):  # PyTorch's
        own |= own.pop(store) if issubclass(type(own.get(store)), dict) else {}
    return own


def is_users(frame: FrameType) -> bool:
    return Place(frame.f_code.co_filename, 0).is_users


def calls_at(frame: FrameType, line: int) -> list[ast.Call]:
    """The calls on that line of the frame's source, the outermost first."""
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    return [n for n in ast.walk(tree) if isinstance(n, ast.Call) and n.lineno <= line <= (n.end_lineno or 0)]


def value_of(node: ast.expr, frame: FrameType) -> Any:
    """The value of a name, a literal, or an attribute or item of one. Else raises LookupError or ValueError."""
    match node:
        case ast.Name(name):
            return frame.f_locals[name] if name in frame.f_locals else frame.f_globals[name]
        case ast.Attribute(owner, name):
            return attributes(value_of(owner, frame))[name]
        case ast.Subscript(owner, key) if type(holder := value_of(owner, frame)) in (dict, list, tuple):
            return holder[ast.literal_eval(key)]
    return ast.literal_eval(node)


def argument_like(entry: Entry, dims: Sequence[int | None], dtype: str | None) -> str | None:
    """The code of the one argument on that line that has this shape, and this dtype if several do."""
    frame, found = entry[0], {}
    for call in calls_at(*entry):
        for node in (*call.args, *(keyword.value for keyword in call.keywords)):
            try:
                seen = shape_and_dtype(value_of(node, frame))
            except (LookupError, ValueError, TypeError):
                continue
            if seen and seen[0] == tuple(dims):
                found[ast.unparse(node)] = seen[1]
    names = [name for name in found if len(found) == 1 or found[name] == dtype]
    return names[0] if len(names) == 1 else None


def layer_name(layer: Any, entries: Sequence[Entry]) -> str:
    """A layer's name as the user would type it: `net.blocks[2].conv`. A nameless model goes by its class."""
    scopes = [dict(frame.f_locals) for frame, _ in entries]
    users = [scope for scope, (frame, _) in zip(scopes, entries, strict=True) if is_users(frame)]
    variables = [
        (name, value)
        for scope in users
        for name, value in scope.items()
        if _is_module(value) and name != "self" and not name.startswith("_")
    ]
    lines = (linecache.getline(frame.f_code.co_filename, line) for frame, line in entries if is_users(frame))
    typed = set(re.findall(r"\w+", " ".join(lines)))
    running = [scope["self"] for scope in scopes if _is_module(scope.get("self")) and scope["self"] is not layer]
    for root in (*running, *(value for _, value in variables), layer):
        if (path := next((path for path, module in _parts(root) if module is layer), None)) is not None:
            names = [name for name, value in variables if value is root]
            # A jit or a check runs a copy, which is known by its class and by the line that passed it in.
            alike = {name for name, value in variables if type(value) is type(root) and name in typed}
            return (names or [*alike] * (len(alike) == 1) or [type(root).__name__])[0] + path
    raise AssertionError("a layer is part of itself")


def _is_module(value: Any) -> bool:
    return any(base.__name__ == "Module" and package_of(base) in _MODULE_PACKAGES for base in type(value).__mro__)


def _parts(root: Any) -> Iterator[tuple[str, Any]]:
    queue, seen = [("", root)], {id(root)}
    for path, value in itertools.islice(queue, _MOST_MODULES):
        yield path, value
        is_plain = type(value) in (list, tuple, dict)
        items: Iterable[tuple[Any, Any]] = attributes(value).items()
        if is_plain:
            items = value.items() if type(value) is dict else enumerate(value)
        for key, child in itertools.islice(items, 1000):
            if type(key) in (str, int) and id(child) not in seen and (_is_module(child) or _may_hold_layers(child)):
                seen.add(id(child))
                step = f"[{key}]" if str(key).isdigit() else f"[{key!r}]" if is_plain else f".{key}"
                queue.append((path + step, child))


def _may_hold_layers(value: Any) -> bool:
    return type(value) in (list, tuple, dict) and len(value) > 0
