"""The decoder, written once: an architecture as a list of steps. Only this file knows how a layer is wired."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

from stillshape.patches.architecture import Architecture
from stillshape.patches.layers import Attention, Convolution, LatentAttention, Layer, Mixer, Mixture, Recurrence
from stillshape.patches.steps import (
    EMBEDDED,
    INPUT,
    PREDICTOR,
    Attend,
    AttendLatent,
    Experts,
    Join,
    Linear,
    Lookup,
    Norm,
    Scan,
    ShortConv,
    Stage,
)

Kind = TypeVar("Kind")


def stages(model: Architecture) -> list[Stage]:
    """The embedding, each layer, and the head, which may be empty."""
    layers = (_layer(model, layer, f"layers.{index}", index) for index, layer in enumerate(model.layers))
    return [_embedding(model), *layers, _head(model)]


def predictor_stages(model: Architecture) -> list[Stage]:
    """The same for any prediction head. INPUT is at first a hidden state, and EMBEDDED the next token."""
    if not model.predictor:
        return []
    halves = Norm(f"{PREDICTOR}.embedding_norm", EMBEDDED), Norm(f"{PREDICTOR}.hidden_norm", INPUT)
    joined = Join(f"{PREDICTOR}.joined", halves[0].name, halves[1].name)
    return [
        [*halves, joined, Linear(f"{PREDICTOR}.project", joined.name)],
        _layer(model, model.predictor, PREDICTOR, len(model.layers)),
        [dataclasses.replace(head_of(model), norm=f"{PREDICTOR}.final_norm")],
    ]


def hidden_stage(model: Architecture, head: Stage) -> Stage:
    """It gives hidden states where this last stage gives logits. Empty if no norm comes before those."""
    if model.output != "logits" or not isinstance(first := head[0], Linear) or not first.norm:
        return []
    return [Linear("project_out", INPUT, first.norm) if model.assists else Norm(first.norm, INPUT)]


def steps_of(model: Architecture, kind: type[Kind]) -> Iterator[Kind]:
    return (step for stage in stages(model) for step in stage if isinstance(step, kind))


def cached_steps(model: Architecture) -> list[Attend | AttendLatent | ShortConv | Scan]:
    """Those with a place of their own in the cache, in the order of their places."""
    return [
        step
        for stage in stages(model) + predictor_stages(model)
        for step in stage
        if isinstance(step, AttendLatent | ShortConv | Scan)
        or (isinstance(step, Attend) and step.attention.keys_of is None)
    ]


def matrices_by_head(model: Architecture) -> set[str]:
    listed = (step for stage in stages(model) + predictor_stages(model) for step in stage)
    return {step.name for step in listed if isinstance(step, Linear) and step.heads > 1}


def head_of(model: Architecture) -> Linear:
    """Of a model that gives logits."""
    head = _head(model)[-1]
    assert isinstance(head, Linear)
    return head


def head_matrix(model: Architecture) -> str | None:
    return head_of(model).matrix if model.output == "logits" else None


def _embedding(model: Architecture) -> Stage:
    if model.assists:  # as a prediction head begins
        return [Join("joined", EMBEDDED, INPUT), Linear("project_in", "joined")]
    stage: Stage = [Lookup("embedding", "token", scale=model.embedding_scale)]
    if model.projected_embedding:
        stage.append(Linear("project_in", "embedding"))
    if model.token_types:
        stage.append(Lookup("token_types", "type", residual=stage[-1].name))
    if model.learned_positions:
        stage.append(Lookup("positions", "position", residual=stage[-1].name))
    if model.embedding_norm:
        stage.append(Norm("embedding_norm", stage[-1].name))
    return stage


def _head(model: Architecture) -> Stage:
    if model.output == "hidden":
        return [Norm("final_norm", INPUT)] if model.final_norm else []
    norm, tied_to = "final_norm" if model.final_norm else None, "embedding" if model.tied_head else None
    head = Linear("head", INPUT, norm, tied_to=tied_to)
    if model.logit_cap:
        head = dataclasses.replace(head, activation="soft_cap", limit=model.logit_cap)
    if model.projected_embedding:
        return [Linear("project_out", INPUT, norm), dataclasses.replace(head, x="project_out", norm=None)]
    return [head]


def _layer(model: Architecture, layer: Layer, at: str, index: int) -> Stage:
    stage = _block(model, layer, at, index)
    if layer.own_input:
        stage += _own_input(model, layer.own_input, at, stage[-1].name)
    if layer.scaled:
        if not isinstance(stage[-1], Norm):
            raise ValueError("only a layer that ends in a norm can be scaled")
        stage[-1] = dataclasses.replace(stage[-1], scale=f"{at}.scale")
    return stage


def _block(model: Architecture, layer: Layer, at: str, index: int) -> Stage:
    out, attention_norm, mlp_norm = f"{at}.out", f"{at}.attention_norm", f"{at}.mlp_norm"

    def mix(norm: str | None, residual: str | None) -> Stage:
        assert layer.mixer
        mixing = _mixer(layer.mixer, at, index, norm, model.hidden)
        return [*mixing, Linear(out, mixing[-1].name, residual=residual)]

    def feed(x: str, norm: str | None, residual: str | None) -> Stage:
        if isinstance(layer.feed, Mixture):
            return _mixture(model, layer.feed, at, x, norm, residual)
        return _mlp(model, at, x, norm, residual)

    def normed(branch: Stage, norm: str, residual: str | None = None) -> Stage:
        return [*branch, Norm(norm, branch[-1].name, residual, epsilon=model.output_norm_epsilon)]

    match model.block:
        case "sequential" if not (layer.mixer and layer.feed):
            return mix(attention_norm, INPUT) if layer.mixer else feed(INPUT, mlp_norm, INPUT)
        case "sequential":
            return mix(None if model.embedding_norm and not index else attention_norm, INPUT) + feed(out, mlp_norm, out)
        case "parallel":
            return mix(attention_norm, INPUT) + feed(INPUT, mlp_norm, out)
        case "shared_norm":
            return mix(attention_norm, INPUT) + feed(INPUT, attention_norm, out)
        case "post_norm":
            return normed(mix(None, INPUT), attention_norm) + normed(
                feed(attention_norm, None, attention_norm), mlp_norm
            )
        case "sandwich" | "output_norm":
            first, second = (attention_norm, mlp_norm) if model.block == "sandwich" else (None, None)
            summed = f"{at}.attention_output_norm"
            attended = normed(mix(first, None), summed, INPUT)
            return attended + normed(feed(summed, second, None), f"{at}.mlp_output_norm", summed)
    raise ValueError(f"there is no block {model.block!r}")


def _mixer(mixer: Mixer, at: str, index: int, norm: str | None, hidden: int) -> Stage:
    """Up to the matrix that leads back to the residual stream."""
    qkv, conv, gate = f"{at}.qkv", f"{at}.conv", f"{at}.output_gate"
    match mixer:
        case Attention():
            has_keys = mixer.keys_of is None
            norms = {"q": mixer.qk_norm, "k": mixer.qk_norm and has_keys, "v": mixer.v_norm and has_keys}
            names = (f"{at}.{letter}_norm" if present else None for letter, present in norms.items())
            attend = Attend(f"{at}.attention", qkv, index if mixer.keys_of is None else mixer.keys_of, mixer, *names)
            if mixer.head_gates:
                gates = Linear(f"{at}.head_gates", INPUT, norm, activation="sigmoid", exact=True)
                return [Linear(qkv, INPUT, norm), gates, dataclasses.replace(attend, gates=gates.name)]
            gating = [Linear(gate, INPUT, norm, activation="sigmoid", times=attend.name)] if mixer.gated else []
            return [Linear(qkv, INPUT, norm), attend, *gating]
        case LatentAttention():
            return _latent_attention(mixer, at, norm)
        case Convolution():
            return [
                Linear(f"{at}.conv_input", INPUT, norm, gate=f"{at}.conv_input.gate"),
                ShortConv(conv, f"{at}.conv_input", mixer.taps, hidden),
                Linear(gate, INPUT, norm, times=conv),
            ]
        case Recurrence():
            return [
                Linear(qkv, INPUT, norm),
                ShortConv(conv, qkv, mixer.taps, sum(mixer.widths), mixer.activation),
                Linear(gate, INPUT, norm),
                Linear(f"{at}.rates", INPUT, norm, exact=True),
                Scan(f"{at}.scan", conv, gate, f"{at}.rates", mixer),
            ]
    raise ValueError(f"there is no mixer {mixer!r}")


def _latent_attention(mixer: LatentAttention, at: str, norm: str | None) -> Stage:
    """A prompt takes this form too, and never expands the keys: its bits must be those of decoding."""
    stage: Stage = [latents := Linear(f"{at}.latents", INPUT, norm)]
    queries = Linear(f"{at}.queries", INPUT, norm)
    if mixer.query_latent:
        stage.append(Linear(f"{at}.query_latent", INPUT, norm))
        queries = Linear(queries.name, stage[-1].name, f"{at}.query_latent_norm", epsilon=mixer.epsilon)
    turning = dataclasses.replace(queries, name=f"{at}.turning")
    absorb = Linear(f"{at}.absorb", queries.name, heads=mixer.heads)
    attend = AttendLatent(f"{at}.attention", absorb.name, turning.name, latents.name, f"{at}.latent_norm", mixer)
    return [*stage, queries, turning, absorb, attend, Linear(f"{at}.expand", attend.name, heads=mixer.heads)]


def _mlp(
    model: Architecture, at: str, x: str, norm: str | None, residual: str | None, times: str | None = None
) -> Stage:
    up = Linear(f"{at}.up", x, norm, f"{at}.gate" if model.gated else None, model.activation)
    return [up, Linear(f"{at}.down", up.name, residual=residual, times=times)]


def _mixture(model: Architecture, mixture: Mixture, at: str, x: str, norm: str | None, residual: str | None) -> Stage:
    activation = model.activation if mixture.swiglu_limit is None else "clamped_swiglu"

    def routed(router_norm: str | None, experts_norm: str | None, added_to: str | None) -> Stage:
        router = Linear(f"{at}.router", x, router_norm, exact=True)
        experts = Experts(f"{at}.experts", x, router.name, mixture, experts_norm, activation, added_to, model.gated)
        if not mixture.latent:
            return [router, experts]
        narrowed = Linear(f"{at}.to_latent", x, experts_norm)
        experts = dataclasses.replace(experts, x=narrowed.name, norm=None, residual=None)
        return [router, narrowed, experts, Linear(f"{at}.from_latent", experts.name, residual=added_to)]

    if not mixture.shared_width:
        return routed(norm, norm, residual)
    match mixture.sharing:
        case "added":
            return _mlp(model, at, x, norm, residual) + routed(norm, norm, f"{at}.down")
        case "gated":
            share = Linear(f"{at}.shared_share", x, norm, activation="sigmoid", exact=True)
            return [share, *_mlp(model, at, x, norm, residual, share.name), *routed(norm, norm, f"{at}.down")]
        case "normed":
            shared = Norm(f"{at}.shared_output_norm", f"{at}.down", residual)
            return [
                *_mlp(model, at, x, norm, None),
                shared,
                *routed(f"{at}.router_norm", f"{at}.experts_norm", None),
                Norm(f"{at}.experts_output_norm", f"{at}.experts", shared.name),
            ]
    raise ValueError(f"there is no sharing {mixture.sharing!r}")


def _own_input(model: Architecture, width: int, at: str, x: str) -> Stage:
    """A row of the layer's own table and a projection of the embedding, each over root 2, go in through a gate."""
    return [
        Lookup(f"{at}.table", "token", scale=(width / 2) ** 0.5),
        Linear(f"{at}.projection", EMBEDDED),
        Norm(f"{at}.projection_norm", f"{at}.projection", f"{at}.table"),
        Linear(f"{at}.own_gate", x, activation=model.activation, times=f"{at}.projection_norm"),
        Linear(f"{at}.own_out", f"{at}.own_gate"),
        Norm(f"{at}.own_output_norm", f"{at}.own_out", x),
    ]
