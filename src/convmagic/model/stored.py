"""Evidence, and what holds it, as JSON data."""

import types
import typing
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar

from convmagic.model.evidence import Evidence, Signal
from convmagic.model.signs import Sign

T = TypeVar("T")

VERSION = 2
_SIGNS = {str(sign): sign for sign in Sign.every()}


def to_json(value: Any) -> dict[str, Any]:
    return asdict(value, dict_factory=lambda items: {k: str(v) if isinstance(v, Sign) else v for k, v in items})


def from_json(kind: type[T], data: Any) -> T:
    """Reads any version up to this one. Missing keys take their defaults."""
    return typing.cast(T, _rebuild(kind, data))


def _rebuild(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if isinstance(kind, types.UnionType):
        return _rebuild(typing.get_args(kind)[0], data)
    if typing.get_origin(kind) is tuple:
        return tuple(_rebuild(typing.get_args(kind)[0], item) for item in data)
    if isinstance(kind, type) and is_dataclass(kind):
        data = _from_version_1(kind, data) | data
        return kind(**{f.name: _rebuild(f.type, data[f.name]) for f in fields(kind) if f.name in data})
    return _SIGNS[data] if kind is Sign else data


def _from_version_1(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    """The keys that it had under other names."""
    if kind is Signal and "kind" in data:  # ("driver", "no-device") is Driver.NO_DEVICE
        member = data.get("about", "").upper().replace("-", "_") or "ANY"
        return {"sign": f"{data['kind'].title().replace('-', '')}.{member}"}
    return {"failed_results": data.get("spoiled", ())} if kind is Evidence else {}
