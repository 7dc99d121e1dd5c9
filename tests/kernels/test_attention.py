import itertools

import numpy as np
import pytest

from stillshape.pipelines.engines.cache_layout import CACHE_PRECISIONS, position_bytes
from tests.support.operators import ints, normalize, one_place

CAPACITY = 304
# heads, kv_heads, head_size, rotary_pairs, window, norm
SHAPES = [
    (1, 1, 1, 0, 0, None),
    (3, 1, 64, 32, 0, None),
    (4, 4, 80, 16, 0, "layer"),
    (10, 2, 20, 3, 37, "rms"),
    (27, 1, 8, 4, 140, None),
]


class Layer:
    def __init__(self, run, shape, precision, length=300, capacity=CAPACITY, ring=False):
        self.run = run
        heads, kv_heads, size, pairs, window, norm = self.shape = shape
        random = np.random.default_rng(0)
        self.qkv = random.standard_normal((length, (heads + 2 * kv_heads) * size), np.float32)
        angles = np.arange(length)[:, None] * random.random(pairs)
        self.rotation = np.concatenate([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
        self.place = one_place(capacity, kv_heads * position_bytes(size, precision), pooled=not ring)
        self.place["page_table"] = np.random.default_rng(1).permutation(capacity // 8).reshape(2, -1).astype(np.int32)
        self.attributes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "rotary_pairs": pairs}
        self.attributes |= {"place": 1, "window": window, "scale": 0.4} | (
            {"norm": norm, "epsilon": 0.01} if norm else {}
        )
        names = [f"{letter}_norm_{part}" for letter in "qk" for part in ("weight", "bias")] if norm else []
        self.norms = {name: random.standard_normal(size, np.float32) for name in names}

    def step(self, positions, slots=0, threads=1, in_place=True, changed_attributes=None, **changed):
        positions = ints(*positions)
        inputs = {"x": self.qkv[positions % len(self.qkv)], "positions": positions, **self.place, **self.norms}
        inputs["slots"] = np.broadcast_to(slots, positions.shape).astype(np.int32)
        inputs["rotation"] = self.rotation[positions % len(self.qkv)] if self.rotation.size else None
        attributes = self.attributes | (changed_attributes or {})
        return self.run("Attention", inputs | changed, attributes, threads=threads, in_place=in_place)

    def expected(self, both_ways=False, biases=None):
        heads, kv_heads, size, pairs, window, norm = self.shape
        q, k, v = np.split(self.qkv.reshape(len(self.qkv), -1, size).astype(np.float64), [heads, heads + kv_heads], 1)

        def position(x, letter):
            if norm:
                x = normalize(x, norm, self.norms[f"{letter}_norm_weight"], self.norms[f"{letter}_norm_bias"], 0.01)
            turn = (self.rotation[:, :pairs] + 1j * self.rotation[:, pairs:])[:, None]
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turn
            return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

        k, v = (x.repeat(heads // kv_heads, 1) for x in (position(k, "k"), v))
        scores = np.einsum("qhd,khd->hqk", position(q, "q"), k) * 0.4
        distance = np.subtract.outer(*[np.arange(len(q))] * 2)
        scores += 0 if biases is None else biases[:, biases.shape[1] // 2 - distance]
        distance = np.abs(distance) if both_ways else distance
        weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


@pytest.mark.parametrize("precision", CACHE_PRECISIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_numpy_and_is_bit_identical_however_it_is_cut(run, shape, precision):
    layer = Layer(run, shape, precision)
    whole = layer.step(range(300), threads=3)
    np.testing.assert_allclose(whole, layer.expected(), atol={"float32": 3e-5, "int16": 2e-3, "int8": 0.25}[precision])
    edges = [0, 1, 2, 15, 16, 17, 127, 128, 129, 131, 255, 256, 257, 299, 300]
    pieces = [layer.step(range(start, end), slots=1) for start, end in itertools.pairwise(edges)]
    assert np.array_equal(np.concatenate(pieces), whole)
    assert np.array_equal(layer.step([200, 201, 50], slots=[1, 1, 0], threads=2), whole[[200, 201, 50]])


@pytest.mark.parametrize("precision", CACHE_PRECISIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_splitting_the_context_among_threads_changes_no_bit(run, shape, precision):
    layer = Layer(run, shape, precision)
    whole = layer.step(range(300))
    edges = [0, 126, 130, 131, 250, 255, 257, 299, 300]
    for (start, end), threads in zip(itertools.pairwise(edges), itertools.cycle([64, 8, 32]), strict=False):
        positions, slots = [*range(start, end), 290], [1] * (end - start) + [0]
        actual = layer.step(positions, slots, threads, changed_attributes={"expected_threads": threads})
        assert np.array_equal(actual, whole[positions])


@pytest.mark.parametrize("precision", CACHE_PRECISIONS)
@pytest.mark.parametrize(("shape", "ring", "rows"), [(SHAPES[3], 128, 75), (SHAPES[4], 256, 100)])
def test_a_ring_gives_the_bits_of_a_whole_cache(run, shape, ring, rows, precision):
    whole = Layer(run, shape, precision, 600, capacity=608).step(range(600))
    layer, random, start = Layer(run, shape, precision, 600, ring, True), np.random.default_rng(0), 0
    while start < 550:
        end, threads = min(start + random.choice([1, 3, rows]), 600), int(random.choice([1, 8]))
        actual = layer.step(range(start, end), 1, threads, changed_attributes={"expected_threads": threads})
        assert np.array_equal(actual, whole[start:end])
        start = max(end - random.integers(17), start + 1)
    with pytest.raises(Exception, match="is outside the cache"):
        layer.step(range(400, 401 + rows))


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(("heads", "pairs", "latent"), [(5, 32, 512), (27, 3, 64)])
def test_latent_attention_matches_numpy_and_is_bit_identical_however_it_is_cut(run, heads, pairs, latent, precision):
    random, size, length = np.random.default_rng(0), 2 * pairs + latent, 140
    queries, cached = (random.standard_normal((length, *each, size), np.float32) for each in ((heads,), ()))
    angles, gains = np.arange(length)[:, None] * random.random(pairs), random.standard_normal(latent, np.float32)
    rows = {"x": queries[..., 2 * pairs :], "turning": queries[..., : 2 * pairs], "latents": cached}
    rows["rotation"] = np.concatenate([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
    keys_alone = -(-size // 16) * 16 * (4 if precision == "float32" else 2) + 8 * (precision == "int16")
    fixed = one_place(144, keys_alone, pooled=True) | {"page_table": random.permutation(18).reshape(2, -1).astype("i4")}
    attributes = {"heads": heads, "kv_heads": 1, "head_size": size, "latent": latent, "rotary_pairs": pairs}
    attributes |= {"place": 1, "scale": size**-0.5, "norm": "rms", "epsilon": 0.01}

    def step(start, end, slot, threads):
        inputs = {name: each[start:end].reshape(end - start, -1) for name, each in rows.items()} | fixed
        inputs |= {"positions": ints(*range(start, end)), "slots": ints(*[slot] * (end - start))}
        settings = attributes | {"expected_threads": threads}
        return run("Attention", inputs | {"k_norm_weight": gains}, settings, threads=threads)

    def turned(x):
        return np.moveaxis(x[..., :pairs] + 1j * x[..., pairs : 2 * pairs], 0, -2) * np.exp(1j * angles)

    values = normalize(cached[:, 2 * pairs :], "rms", gains, None, 0.01)
    scores = rows["x"].swapaxes(0, 1) @ values.T + (turned(queries) @ turned(cached).conj().T).real
    weights = np.tril(np.exp(scores * size**-0.5))
    expected = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(length, -1)
    whole = step(0, length, 0, 2)
    np.testing.assert_allclose(whole, expected, atol=3e-5 if precision == "float32" else 3e-3)
    edges = itertools.pairwise([0, 1, 2, 17, 126, 130, 131, 139, 140])
    pieces = [step(start, end, 1, threads) for (start, end), threads in zip(edges, [1, 8] * 4, strict=True)]
    assert np.array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("size", [16, 80, 128, 512])
def test_int8_loses_little_even_to_an_outlying_feature(run, size):
    """Rounded as they are, the other features of such keys and values would have steps 14 times as large."""
    layer = Layer(run, (2, 1, size, 0, 0, None), "int8")
    layer.qkv[:, : 2 * size] *= 2.5 / size**0.5
    plain = layer.step(range(300)) - layer.expected()
    assert np.linalg.norm(plain) < 0.02 * np.linalg.norm(layer.expected())
    layer.qkv[:, [0, size]], layer.qkv[:, [2 * size, 3 * size]] = 0, 40
    mixed = size & -size  # features, over which the outlier is spread
    assert np.linalg.norm(layer.step(range(300)) - layer.expected()) < (1 + 16 / mixed**0.5) * np.linalg.norm(plain)


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("size", [2, 64, 512])
@pytest.mark.parametrize(("query", "key", "value"), [(1, 1, 1), (0, 0, 1e20), (1e-12, 1e12, 1e-20), (1, 1, 0)])
def test_integer_sums_do_not_overflow(run, precision, size, query, key, value):
    """Equal features give the largest codes, and equal signs the largest sums. Every third key is the opposite."""
    layer = Layer(run, (1, 1, size, 0, 0, None), precision)
    signs = np.where(np.arange(300) % 3, 1, -1)[:, None]
    parts = [np.full_like(signs, query / size, float), signs * key, (1 + signs / 4) * value]
    layer.qkv = np.concatenate(parts, 1).repeat(size, 1).astype(np.float32)
    if precision == "int8":  # its transform makes equal features of a single one
        layer.qkv *= (np.eye(1, size) * [[size], [1], [1]]).ravel().astype(np.float32)
    expected, share = layer.expected(), 3e-3 if precision == "int16" else 0.02
    np.testing.assert_allclose(layer.step(range(300)), expected, rtol=share, atol=1e-5 * value)


@pytest.mark.parametrize("precision", CACHE_PRECISIONS)
@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_numbers_that_are_not_finite_reach_the_output(run, precision, part, poison):
    layer = Layer(run, (1, 1, 64, 32, 0, "rms"), precision)
    layer.qkv[140, 64 * part + 5] = poison
    assert np.isfinite(layer.step(range(140))).all()
    assert not np.isfinite(layer.step([140])).all()
    assert np.isfinite(layer.step(range(141, 300))).all(-1).tolist() == [part == 0] * 159


def test_rows_that_are_not_live_are_neither_checked_nor_cached(run):
    layer = Layer(run, SHAPES[1], "float32")
    actual = layer.step([0, 1, -5], slots=[0, 0, 99], live=ints(2))
    np.testing.assert_allclose(actual[:2], layer.expected()[:2], atol=1e-5)
    layer.place["cache"][1 + 2 * layer.place["page_table"][0, 0] :][:2] = 255  # the first 16 positions
    assert (layer.place["cache"] == 255).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [CAPACITY]}, "position 304 is outside"),
        ({"positions": [-1]}, "position -1 is outside"),
        ({"slots": 2}, "slot 2 is outside"),
        ({"slots": -1}, "slot -1 is outside"),
        ({"positions": [0, 2]}, "consecutive positions"),
        ({"positions": [0, 0, 1], "slots": [0, 1, 0]}, "must be adjacent"),
        ({"in_place": False}, "bound to one buffer"),
        ({"places": ints([0, 1, 1, 1], [1, 15, 512, 0])}, "its place must have"),
        ({"places": ints([0, 1, 1, 1], [1, 16, 500, 0])}, "its place must have"),
        ({"places": ints([0, 1, 1, 1], [2, 2 * CAPACITY, 512, 0])}, "place 1 is outside"),
        ({"places": ints([0, 1, 1, 1], [-1, 16, 512, 0])}, "place 1 is outside"),
        ({"places": ints([0, 1, 1, 1], [1, CAPACITY, 512, 3])}, "place 1 is outside"),
        ({"places": ints([0, 1, 1, 1], [1, 2**31 - 16, 2**31 - 1, 2**31 - 1])}, "place 1 is outside"),
        ({"page_table": ints([CAPACITY // 8])}, "position 0 is outside"),
        ({"page_table": ints([0, -1, 1]), "positions": [40]}, "position 40 is outside"),
        ({"cache": np.zeros((16, 512), np.uint8)}, "the cache must be"),
        ({"changed_attributes": {"place": 2}}, "has no place 2"),
        ({"rotation": None}, "rotation is missing"),
        ({"rotation": np.zeros(3, np.float32)}, "rotation has 3 elements"),
        ({"changed_attributes": {"heads": 4}}, "320 wide, not 384"),
        ({"changed_attributes": {"kv_heads": 2}}, "must divide"),
        ({"changed_attributes": {"head_size": 577}}, "past the limit"),
        ({"changed_attributes": {"rotary_pairs": 33}}, "more than half"),
    ],
)
def test_bad_operands_are_errors(run, changes, message):
    with pytest.raises(Exception, match=message):
        Layer(run, SHAPES[1], "float32", length=4).step(**{"positions": [0], **changes})


@pytest.mark.parametrize("precision", CACHE_PRECISIONS)
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_whole_texts_see_both_ways_with_a_bias_for_each_distance(run, shape, precision):
    for length in 3, 129, 300:
        layer, attributes = Layer(run, shape, precision, length), {"whole_text": 1, "reach": 300}
        biases = np.random.default_rng(2).standard_normal((shape[0], 599), np.float32)
        given = {"changed_attributes": attributes, "distance_biases": biases}
        alone = layer.step(range(length), **given)
        np.testing.assert_allclose(
            alone, layer.expected(True, biases), atol={"float32": 3e-5, "int16": 2e-3, "int8": 0.25}[precision]
        )
        beside = layer.step([0, 1, *range(length)], [0, 0] + [1] * length, threads=3, **given)
        assert np.array_equal(beside[2:], alone)


@pytest.mark.parametrize(("positions", "message"), [([1, 2], "starts at position 0"), (range(5), "no distance biases")])
def test_a_whole_text_must_be_whole_and_within_reach(run, positions, message):
    given = {"changed_attributes": {"whole_text": 1, "reach": 4}, "distance_biases": np.zeros(7, np.float32)}
    with pytest.raises(Exception, match=message):
        Layer(run, SHAPES[0], "float32").step(positions, **given)
