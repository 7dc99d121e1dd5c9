"""Short convolutions and scans against plain loops in float64."""

import numpy as np
import pytest

from tests.support.operators import ints, normalize, one_place

TOKENS = 70
# start, end, and the positions that a scan sums up afterwards. Some steps take tokens back.
CUTS = [(0, 1, 0), (0, 3, 3), (3, 40, 24), (24, 26, 24), (25, 26, 26), (26, 42, 26), (42, 43, 30), (37, TOKENS, 70)]


def silu(x):
    return x / (1 + np.exp(-x))


def rows_of(start, end, slot):
    return {"positions": ints(*range(start, end)), "slots": ints(*[slot] * (end - start))}


@pytest.mark.parametrize(("taps", "width"), [(1, 5), (4, 300), (16, 33)])
def test_a_convolution_matches_numpy_however_it_is_cut(run, taps, width):
    x, weight, (bias,) = (np.random.default_rng(n).standard_normal((n, width), np.float32) for n in (TOKENS, taps, 1))
    inputs = {"weight": weight, "bias": bias, **one_place(taps - 1 + 16, 4 * width)}

    def step(start, end, slot):
        attributes = {"place": 1, "taps": taps, "activation": "silu"}
        return run("ShortConv", {"x": x[start:end], **rows_of(start, end, slot), **inputs}, attributes, threads=3)

    whole = step(0, TOKENS, 0)
    expected = np.stack([np.convolve(x[:, k], weight[:, k])[:TOKENS] for k in range(width)], 1)
    np.testing.assert_allclose(whole, silu(expected + bias), atol=1e-5)
    for start, end, _ in CUTS:
        assert np.array_equal(step(start, end, 1), whole[start:end])


class Scan:
    def __init__(self, run, rule, heads, key_heads, key_size, value_size):
        self.run, self.sizes, self.is_delta = run, (heads, key_heads, key_size, value_size), rule == "delta"
        random, values = np.random.default_rng(0), heads * value_size
        widths = {"x": 2 * key_heads * key_size + values, "gate": values, "rates": heads * (1 + self.is_delta)}
        self.rows = {name: random.standard_normal((TOKENS, width), np.float32) for name, width in widths.items()}
        lengths = {"step_bias": heads, "log_rate": heads, "norm_weight": values, "skip": heads}
        self.weights = {name: random.standard_normal(length, np.float32) for name, length in lengths.items()}
        self.place = one_place(16, 4 * (widths["x"] + 2 * heads), 4 * heads * key_size * -(-value_size // 32) * 32)
        self.attributes = dict(zip(("heads", "key_heads", "key_size", "value_size"), self.sizes, strict=True))
        self.attributes |= {"place": 1, "rule": rule, "norm_width": value_size, "epsilon": 0.01}

    def step(self, start, end, committed, slot=0, **changed):
        inputs = {name: rows[start:end] for name, rows in self.rows.items()} | rows_of(start, end, slot)
        inputs |= {"committed": ints(committed, committed), **self.weights, **self.place}
        return self.run("Scan", inputs | changed, self.attributes, threads=3)

    def expected(self):
        heads, key_heads, key_size, value_size = self.sizes
        x, gate, rates = (self.rows[name].astype(np.float64) for name in ("x", "gate", "rates"))
        both = x[:, : 2 * key_heads * key_size].reshape(TOKENS, 2, key_heads, key_size)
        values, y = x[:, -heads * value_size :].reshape(TOKENS, heads, -1), np.zeros((TOKENS, heads, value_size))
        for head in range(heads):
            state = np.zeros((key_size, value_size))
            for token in range(TOKENS):
                (q, k), v = both[token, :, head * key_heads // heads], values[token, head]
                step = np.log1p(np.exp(rates[token, head] + self.weights["step_bias"][head]))
                state *= np.exp(-step * np.exp(self.weights["log_rate"][head]))
                if self.is_delta:
                    q, k = q / np.sqrt((q @ q + 1e-6) * key_size), k / np.sqrt(k @ k + 1e-6)
                    state += np.outer(k, (v - k @ state) / (1 + np.exp(-rates[token, heads + head])))
                else:
                    state += np.outer(k, step * v)
                y[token, head] = q @ state + self.weights["skip"][head] * v
        gate, gains = silu(gate).reshape(y.shape), self.weights["norm_weight"].reshape(heads, -1)
        y = (
            normalize(y, "rms", gains, None, 0.01) * gate
            if self.is_delta
            else normalize(y * gate, "rms", gains, 0, 0.01)
        )
        return y.reshape(TOKENS, -1)


@pytest.mark.parametrize("rule", ["delta", "mamba2"])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (6, 2, 19, 37), (2, 2, 128, 64)])
def test_a_scan_matches_numpy_however_it_is_cut_and_committed(run, rule, sizes):
    scan, before = Scan(run, rule, *sizes), 0
    whole = scan.step(0, TOKENS, [0, TOKENS])
    np.testing.assert_allclose(whole, scan.expected(), atol=2e-4)
    for start, end, after in CUTS:
        assert np.array_equal(scan.step(start, end, [before, after], slot=1), whole[start:end])
        before = after


@pytest.mark.parametrize(
    ("committed", "changes", "message"),
    [
        *(([before, after], {}, "at most 16 positions") for before, after in [(21, 40), (3, 40), (20, 23), (20, 41)]),
        ([20, 40], {"places": ints([0, 1, 1, 1], [1, 16, 4, 2])}, "must hold prepared rows"),
        ([20, 40], {"cache": np.zeros((4, 4096), np.uint8)}, "place 1 is outside"),
        ([20, 40], {"rates": np.zeros(3, np.float32)}, "rates has 3 elements"),
    ],
)
def test_bad_operands_of_a_scan_are_errors(run, committed, changes, message):
    with pytest.raises(Exception, match=message):
        Scan(run, "delta", 2, 1, 16, 32).step(20, 40, committed, **changes)
