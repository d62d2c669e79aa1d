"""Evidence, and what holds it, as JSON data."""

from typing import Any, TypeVar

import cattrs

from convmagic.model.messages import Meaning

T = TypeVar("T")

_MEANINGS = {str(meaning): meaning for meaning in Meaning.every()}
_converter = cattrs.Converter()
_converter.register_unstructure_hook(Meaning, str)
_converter.register_structure_hook(Meaning, lambda name, _: _MEANINGS[name])


def to_json(value: Any) -> dict[str, Any]:
    return dict(_converter.unstructure(value))


def from_json(kind: type[T], data: Any) -> T:
    """Missing keys take their defaults."""
    return _converter.structure(data, kind)
