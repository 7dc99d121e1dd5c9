"""An architecture as a manifest records it."""

import dataclasses
from typing import Any

from stillshape.patches import layers
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import MOST_LAYERS

_KINDS: dict[str, Any] = {name: kind for name, kind in vars(layers).items() if dataclasses.is_dataclass(kind)}
_IMPLIED_KINDS: dict[str, Any] = {"layers": "Layer", "predictor": "Layer", "rotary": "Rotary"}  # by field
_PLAIN_TYPES: dict[object, Any] = {str: str, int: float | int, float: float | int}  # what each accepts
_PLAIN_FIELDS = (
    *("intermediate", "heads", "kv_heads", "head_size", "qk_norm", "rotary"),
    *("attention_scales", "windows", "window_rotary", "own_layers"),
)


def to_json(value: Any) -> Any:
    """Fields at their defaults are left out, since a model's identity hashes this and must outlast a new field."""
    if isinstance(value, tuple):
        return [to_json(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    own = {
        field.name: to_json(each)
        for field in dataclasses.fields(value)
        if (each := getattr(value, field.name)) != field.default
    }
    kind = type(value).__name__
    return {"kind": kind, **own} if kind in _KINDS and kind not in _IMPLIED_KINDS.values() else own


def from_json(record: dict[str, Any]) -> Architecture:
    model: Architecture = _build(Architecture, record if isinstance(record["layers"], list) else _upgraded(record))
    return model


def _build(kind: Any, record: dict[str, Any]) -> Any:
    built = kind(**{name: _read(name, value) for name, value in record.items() if name != "kind"})
    for field in dataclasses.fields(built):
        if field.type in _PLAIN_TYPES and not isinstance(getattr(built, field.name), _PLAIN_TYPES[field.type]):
            raise TypeError(f"{field.name} has a value of the wrong kind")
    return built


def _read(field: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_read(field, each) for each in value)
    if isinstance(value, dict):
        return _build(_KINDS[_IMPLIED_KINDS.get(field) or value["kind"]], value)
    return value


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 5 give a count of layers, and list them only where the fields of a plain layer fall short."""
    count, own_layers = record["layers"], record.get("own_layers")
    if not 1 <= count <= MOST_LAYERS:
        raise ValueError("a size is out of range")
    if any(len(record.get(name, ())) not in (0, count) for name in ("own_layers", "windows", "attention_scales")):
        raise ValueError("it gives two numbers of layers")

    def plain_layer(index: int) -> dict[str, Any]:
        window, scales = record["windows"][index] if record["windows"] else 0, record["attention_scales"]
        attention = {
            "kind": "Attention",
            **{name: record[name] for name in ("heads", "kv_heads", "head_size")},
            "scale": float(scales[index] if scales else record["head_size"] ** -0.5),
            "window": window,
            "rotary": (window and record.get("window_rotary")) or record["rotary"],
            "qk_norm": "each_head" if record["qk_norm"] else None,
        }
        return {"mixer": attention, "feed": {"kind": "Mlp", "width": record["intermediate"]}}

    others = {name: value for name, value in record.items() if name not in _PLAIN_FIELDS}
    return others | {"layers": own_layers or [plain_layer(index) for index in range(count)]}
