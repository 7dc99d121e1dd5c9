"""Mixtures of experts: their sizes in a config, and the two ways in which checkpoints store them."""

import dataclasses
from typing import Any

from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Mixture

_MOST_EXPERTS = 4096  # as in kernels/operators/routing.h


def read_mixture(config: Config, experts: str, width: str, chosen: str = "num_experts_per_tok", **rest: Any) -> Mixture:
    """The arguments name the config's fields."""
    if config.count(experts) > _MOST_EXPERTS:
        config.refuse(experts, f"the limit is {_MOST_EXPERTS}")
    if config.count(chosen) > config.count(experts):
        config.refuse(chosen, f"there are only {config.count(experts)} experts")
    return Mixture(experts=config.count(experts), chosen=config.count(chosen), width=config.count(width), **rest)


def read_grouped_mixture(config: Config, shared_width: int) -> Mixture:
    """As DeepSeek-V3 routes: by sigmoids and a bias, among the experts of the best few groups."""
    for name, only in ("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"):
        if config.get(name, only) != only:
            config.refuse(name, f"it must be {only}")
    mixture = read_mixture(config, "n_routed_experts", "moe_intermediate_size", shared_width=shared_width)
    groups, chosen_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if groups > 1 and (mixture.experts % groups or mixture.experts < 2 * groups):
        config.refuse("n_group", f"it must divide the {mixture.experts} experts into groups of at least 2")
    if chosen_groups > groups or mixture.chosen > mixture.experts // groups * chosen_groups:
        config.refuse("topk_group", f"so many of the {groups} groups must hold at least {mixture.chosen} experts")
    return dataclasses.replace(
        mixture,
        scoring="sigmoid",
        renormalized=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        share_epsilon=1e-20,
        groups=groups,
        chosen_groups=chosen_groups,
    )


def name_grouped_router(model: Description, layer: str, source: str, mixture: Mixture) -> None:
    name_router(model, layer, mixture, f"{source}.gate")
    model.vector(f"{layer}.experts.choice_bias", f"{source}.gate.e_score_correction_bias", mixture.experts)


def name_router(model: Description, layer: str, mixture: Mixture, *names: str) -> None:
    """It is stored under one of the names."""
    shape = mixture.experts, model.architecture.hidden
    model.tensors[f"{layer}.router.weight"] = [_first_of([Part(f"{name}.weight", shape) for name in names])]


def name_experts(
    model: Description,
    layer: str,
    mixture: Mixture,
    *,
    stacked: list[tuple[str, str]],
    one_by_one: tuple[str, str, str] | None = None,
) -> None:
    """`stacked` has the names that [experts, gate and up, hidden] and [experts, hidden, width] may have.

    `one_by_one` has those of gate, up and down, with {} for the expert's number.
    """
    count, width, hidden = mixture.experts, mixture.width, model.architecture.hidden
    for expert in range(count):
        for index, role in enumerate(("gate", "up", "down")):
            shape = (hidden, width) if role == "down" else (width, hidden)
            whole = (count, *shape) if role == "down" else (count, 2 * width, hidden)
            key = (expert, slice(width, None) if role == "up" else slice(shape[0]))
            parts = [Part(names[role == "down"], shape, whole_shape=whole, key=key) for names in stacked]
            if one_by_one:
                parts.append(Part(f"{one_by_one[index].format(expert)}.weight", shape))
            model.tensors[f"{layer}.experts.{expert}.{role}.weight"] = [_first_of(parts)]


def usual_names(source: str, matrices: tuple[str, str, str], older_source: str | None = None) -> dict[str, Any]:
    """For `name_experts`: stacked, as transformers 5 holds them, or one by one, as it saves most of them."""
    return {
        "stacked": [(f"{source}.gate_up_proj", f"{source}.down_proj")],
        "one_by_one": tuple(f"{older_source or source}.{{}}.{matrix}" for matrix in matrices),
    }


def _first_of(parts: list[Part]) -> Part:
    first, *others = parts
    return dataclasses.replace(first, otherwise=_first_of(others)) if others else first
