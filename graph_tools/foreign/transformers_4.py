"""optimum runs on transformers 4, which ignores the `rope_parameters` that transformers 5 saves, and uses defaults."""

from typing import Any

from stillshape.errors import StillshapeError

_OLD_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


def old_rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers 4 must be told."""
    rope = config.get("rope_parameters")
    if not rope or not isinstance(rope, dict):
        return {}
    if by_layer := [value for value in rope.values() if isinstance(value, dict)]:
        if any(value != by_layer[0] for value in by_layer):
            raise StillshapeError(
                "This model's rope_parameters differ by layer, which optimum's transformers 4 would ignore. "
                "Export from a config.json that transformers 4 wrote."
            )
        rope = by_layer[0]
    scaling = {key: value for key, value in rope.items() if key not in _OLD_NAMES}
    fields = {old: rope[new] for new, names in _OLD_NAMES.items() if new in rope for old in names}
    return fields | {"rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


def check_rope_was_read(config: dict[str, Any]) -> None:
    """An export's config.json holds both what the checkpoint said and what the exporter used."""
    if not str(config.get("transformers_version")).startswith("4."):
        return
    for name, meant in old_rope_fields(config).items():
        used = config.get(name, meant)
        if (bool(used) != bool(meant)) if name == "rope_scaling" else used != meant:
            raise StillshapeError(
                f"This export is wrong: its checkpoint's rope_parameters mean {name} = {meant}, but the exporter's "
                f"transformers 4 used {used}. Give Stillshape the checkpoint itself."
            )
