"""Sliding attention windows, for the architectures that have them."""

from stillshape.patches.config import Config


def read_windows(config: Config, layers: int, *, enabled: bool = True, first_sliding: int = 0) -> tuple[int, ...]:
    """A window for each layer, from `layer_types` or else for the layers from `first_sliding` on."""
    window = config.count("sliding_window") if enabled and config.get("sliding_window") is not None else 0
    if config.get("layer_types") is None:
        return tuple(window if layer >= first_sliding else 0 for layer in range(layers))
    kinds, known = config.get("layer_types"), ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        config.refuse("layer_types", f"each of the {layers} layers must be one of {', '.join(known)}")
    if not window and "sliding_attention" in kinds:
        config.refuse("layer_types", "it has sliding layers, but no sliding_window is in use")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
