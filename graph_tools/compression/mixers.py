"""Attention, short convolutions and scans in numpy, for one window of text that starts at position 0."""

import numpy as np

from stillshape.arrays import Floats
from stillshape.graph_tools.compression.activations import activate, sigmoid
from stillshape.patches.layers import Attention, Recurrence, Rotary

_QUERY_ROWS = 128  # scored together, against only the keys that they may see
_LEAST_EXPONENT = -60  # lower gives denormal numbers, which are slow


def attend(
    attention: Attention,
    queries: Floats,
    keys: Floats,
    values: Floats,
    sinks: Floats | None = None,
    distance_biases: Floats | None = None,
) -> Floats:
    """[tokens, heads, head size], normed and not yet rotated -> [tokens, width]"""
    tokens, rotary = len(queries), attention.rotary
    growth = 1 + attention.growth * np.log1p(np.arange(tokens) // attention.growth_period)
    queries = _rotate(rotary, queries.swapaxes(0, 1)) * (attention.scale * growth[:, None]).astype(np.float32)
    queries = queries.reshape(attention.kv_heads, -1, tokens, attention.head_size)
    keys, values = _rotate(rotary, keys.swapaxes(0, 1))[:, None], values.swapaxes(0, 1)[:, None]
    mixed = np.empty_like(queries)
    for start in range(0, tokens, _QUERY_ROWS):
        stop = min(start + _QUERY_ROWS, tokens)
        seen = tokens if attention.both_ways else stop
        ages = np.arange(start, stop)[:, None] - np.arange(seen)
        scores = queries[:, :, start:stop] @ keys[:, :, :seen].swapaxes(2, 3)
        if distance_biases is not None:
            scores += distance_biases.reshape(*scores.shape[:2], -1)[:, :, attention.reach - 1 - ages]
        ages = np.abs(ages) if attention.both_ways else ages
        scores = activate("soft_cap" if attention.soft_cap else None, scores, attention.soft_cap)
        scores += np.where((ages < 0) | (ages >= (attention.window or tokens)), -np.inf, 0).astype(np.float32)
        top = scores.max(-1, keepdims=True)
        scores -= top
        total = np.exp(np.maximum(scores, _LEAST_EXPONENT, out=scores), out=scores).sum(-1, keepdims=True)
        if sinks is not None:
            total += np.exp(np.minimum(sinks.reshape(attention.kv_heads, -1, 1, 1) - top, -_LEAST_EXPONENT))
        mixed[:, :, start:stop] = scores @ values[:, :, :seen] / total
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def convolve(x: Floats, weights: Floats) -> Floats:
    """[tokens, width] by [age, width]"""
    y = x * weights[0]
    for age in range(1, len(weights)):
        y[age:] += x[:-age] * weights[age]
    return np.asarray(y)


def scan(recurrence: Recurrence, x: Floats, gates: Floats, rates: Floats, weights: dict[str, Floats]) -> Floats:
    """kernels/kernels.h has the maths. `weights` has step_bias, log_rate and gains, and perhaps skip."""
    tokens, heads, is_delta = len(x), recurrence.heads, recurrence.rule == "delta"
    *both, values = np.split(x, np.cumsum(recurrence.widths[:2]), axis=-1)
    both = [each.reshape(tokens, recurrence.key_heads, -1).repeat(heads // recurrence.key_heads, 1) for each in both]
    (queries, keys), values = both, values.reshape(tokens, heads, -1)
    strengths = np.logaddexp(np.float32(0), rates[:, :heads] + weights["step_bias"])
    decays = np.exp(np.maximum(-strengths * np.exp(weights["log_rate"]), _LEAST_EXPONENT))
    if is_delta:
        queries, keys = (each / np.sqrt(np.square(each).sum(-1, keepdims=True) + 1e-6) for each in both)
        queries, strengths = queries * recurrence.key_size**-0.5, sigmoid(rates[:, heads:])
    state, y = np.zeros((heads, recurrence.key_size, recurrence.value_size), np.float32), np.empty_like(values)
    for token in range(tokens):
        state *= decays[token, :, None, None]
        change = values[token, :, None] - (keys[token, :, None] @ state if is_delta else 0)
        state += keys[token, :, :, None] * (change * strengths[token, :, None, None])
        y[token] = (queries[token, :, None] @ state)[:, 0]
    if "skip" in weights:
        y += values * weights["skip"][:, None]
    shape, gates = (tokens, -1, recurrence.norm_width), activate("silu", gates)
    y = y.reshape(shape) if is_delta else y.reshape(shape) * gates.reshape(shape)
    y = (y / np.sqrt(np.square(y).mean(-1, keepdims=True) + recurrence.epsilon)).reshape(tokens, -1) * weights["gains"]
    return np.asarray(y * gates if is_delta else y)


def _rotate(rotary: Rotary | None, x: Floats) -> Floats:
    """[heads, tokens, head size]"""
    if rotary is None:
        return x
    angles = np.arange(x.shape[1], dtype=np.float32)[:, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (wave(angles) * np.float32(rotary.scale) for wave in (np.cos, np.sin))
    low, high, rest = np.split(x, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
