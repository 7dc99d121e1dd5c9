"""What kind each layer is: sliding attention windows, and the names that hybrids give their other layers."""

from collections.abc import Sequence

from stillshape.patches.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layer_types(config: Config, known: Sequence[str], default: Sequence[str] | None = None) -> list[str]:
    layers, kinds = config.count("num_hidden_layers"), config.get("layer_types", default)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        config.refuse("layer_types", f"each of the {layers} layers must be one of {', '.join(known)}")
    return kinds


def every_nth_is_full(config: Config, period: int, others: str = SLIDING) -> list[str]:
    return [others if (index + 1) % period else FULL for index in range(config.count("num_hidden_layers"))]


def read_windows(
    config: Config, *, enabled: bool = True, first_sliding: int = 0, default: list[str] | None = None
) -> tuple[int, ...]:
    """A window for each layer: from `layer_types`, else from `default`, else for the layers from `first_sliding` on."""
    window = config.count("sliding_window") if enabled and config.get("sliding_window") is not None else 0
    if config.get("layer_types", default) is None:
        return tuple(window if layer >= first_sliding else 0 for layer in range(config.count("num_hidden_layers")))
    kinds = read_layer_types(config, (FULL, SLIDING), default)
    if not window and SLIDING in kinds:
        config.refuse("layer_types", "it has sliding layers, but no sliding_window is in use")
    return tuple(window if kind == SLIDING else 0 for kind in kinds)
