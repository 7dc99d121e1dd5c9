"""Rotary frequencies from a config, as transformers 4 (`rope_scaling`) and 5 (`rope_parameters`) write it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.patches.config import Config
from stillshape.patches.layers import Rotary

# (parameters, unscaled frequencies, max positions) -> (frequencies, scale of cos and sin, positions that are valid)
Scaling = Callable[[Config, Array, int], tuple[Array, float, int]]


def base_frequencies(features: int, theta: float) -> Array:
    exponents = np.arange(0, features, 2, dtype=np.float32) / np.float32(features)
    return np.asarray(1 / (theta ** exponents.astype(np.float64)).astype(np.float32))


def half_split_rows(heads: int, head_size: int, features: int) -> list[int]:
    """The row order that turns rotation of neighbours (2i, 2i + 1) into rotation of halves. q.k is unchanged."""
    order = [*range(0, features, 2), *range(1, features, 2), *range(features, head_size)]
    return [head * head_size + row for head in range(heads) for row in order]


def rope_of_kind(config: Config, kind: str, theta: object) -> Config:
    """The config as one kind of layer sees it. transformers 4 has a field for each base, and scales the full layers."""
    by_kind, scaling = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    if not (isinstance(by_kind, dict) and all(isinstance(each, dict | None) for each in by_kind.values())):
        config.refuse("rope_parameters", "it must have a set of parameters for each kind of layer")
    if not isinstance(scaling, dict):
        config.refuse("rope_scaling", "it must be a set of parameters")
    own = {**(by_kind.get(kind) or {}), **(scaling if kind == "full_attention" else {})}
    return config.replace(rope_parameters=own, rope_scaling=None, rope_theta=theta)


def take_rope_fields(config: Config, *names: str) -> tuple[Config, Config]:
    """The config without these rope parameters, which its patch sees to, and the rope parameters as they were."""
    field, given = _given_parameters(config)
    return config.replace(**{field: {name: given[name] for name in given.keys() - names}}), Config(given)


def replace_rope_fields(config: Config, **changes: Any) -> Config:
    field, given = _given_parameters(config)
    return config.replace(**{field: given | changes})


def _given_parameters(config: Config) -> tuple[str, dict[str, Any]]:
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(field, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        config.refuse(field, "it must be one set of parameters for all layers")
    return field, given


def read_rotary(
    config: Config, head_size: int, max_positions: int, *, partial: bool, synonyms: dict[str, str] | None = None
) -> tuple[Rotary | None, int]:
    """The rotation, and how many positions it is right for. `partial`: the model may rotate part of a head."""
    field, given = _given_parameters(config)
    inherited = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    original = config.get("original_max_position_embeddings", given.get("original_max_position_embeddings"))
    parameters = Config({**inherited, **given, "original_max_position_embeddings": original or max_positions})

    kind = str(parameters.get("rope_type", parameters.get("type", "default")))
    kind = (synonyms or {}).get(kind, kind)
    if kind not in _SCALINGS:
        config.refuse(field, f"rope type {kind!r} is not one of {', '.join(_SCALINGS)}")
    for name in "mrope_section", "llama_4_scaling_beta":
        if parameters.get(name):
            parameters.refuse(name, "it belongs to another architecture")
    features = head_size if kind == "proportional" else int(head_size * parameters.number("partial_rotary_factor", 1.0))
    if features > head_size or features % 2 or (features != head_size and not partial):
        parameters.refuse("partial_rotary_factor", f"this model cannot rotate {features} of {head_size} features")
    theta = parameters.number("rope_theta", 10000.0)
    if theta <= 1:
        parameters.refuse("rope_theta", "it must be above 1")
    if features == 0:
        return None, max_positions
    with np.errstate(all="ignore"):
        frequencies, scale, limit = _SCALINGS[kind](parameters, base_frequencies(features, theta), max_positions)
    if not np.isfinite(frequencies).all():
        config.refuse(field, "it gives frequencies that are not finite")
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale), limit


def _unscaled(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    return frequencies, 1.0, limit


def _linear(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    return frequencies / parameters.number("factor"), 1.0, limit


def _proportional(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    turning = int(parameters.number("partial_rotary_factor", 1.0) * len(frequencies))
    return frequencies / parameters.number("factor", 1.0) * (np.arange(len(frequencies)) < turning), 1.0, limit


def _slow_down(frequencies: Array, factor: float, share: Array) -> Array:
    """Divide by `factor` where share is 1, keep where it is 0, and blend between."""
    share = share.clip(0, 1)
    return np.asarray(frequencies * (1 - share) + frequencies / factor * share)


def _llama3(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    turns = frequencies * parameters.count("original_max_position_embeddings") / math.tau
    few, many = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    return _slow_down(frequencies, parameters.number("factor"), (many - turns) / (many - few)), 1.0, limit


def _yarn(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    original = parameters.count("original_max_position_embeddings")
    factor = parameters.number("factor", limit / original)
    pairs, log_theta = len(frequencies), math.log(parameters.number("rope_theta", 10000.0))

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau)) / log_theta

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(parameters.number("beta_fast", 0) or 32)
    last = pair_that_turns(parameters.number("beta_slow", 0) or 1)
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    weights = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    scale = parameters.number("attention_factor", gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1))
    share = (np.arange(pairs) - first) / (last - first or 0.001)
    return _slow_down(frequencies, factor, share), scale, limit


def _longrope(parameters: Config, frequencies: Array, limit: int) -> tuple[Array, float, int]:
    # Past the original length the model swaps to long_factor for every position, so phi3.py leaves that to loading.
    original = parameters.count("original_max_position_embeddings", minimum=2)
    factors = parameters.get("short_factor")
    if not isinstance(factors, list) or [type(value) in (int, float) for value in factors] != [True] * len(frequencies):
        parameters.refuse("short_factor", f"it must list {len(frequencies)} numbers")
    growth = max(parameters.number("factor", limit / original), 1)
    scale = parameters.number("attention_factor", math.sqrt(1 + math.log(growth) / math.log(original)))
    return frequencies / np.array(factors, np.float32), scale, min(limit, original)


_SCALINGS: dict[str, Scaling] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it rescales only past max_position_embeddings, which is the length limit here
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
