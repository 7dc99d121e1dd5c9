"""A damaged folder gives an error or numbers, and never a crash. Checksums are made to fit, to reach the kernels."""

import json
import os
import random
import shutil
from pathlib import Path

import onnx
import pytest

from stillshape import StillshapeError, TextGenerationPipeline, export, kernel_library
from stillshape.folder import open_folder
from stillshape.graph_tools.fused.graph import build_graph
from stillshape.graph_tools.fused.layout import GRAPH_VERSION, FusedLayout, checksum
from stillshape.pipelines.engines import native
from tests.support.operators import OTHER_BUILD

KEPT = Path(__file__).parent / "data" / "fused-format-1"
MUTATIONS = int(os.environ.get("STILLSHAPE_TEST_MUTATIONS", 200))
WORDS = ["float32", "int8", "int5", "sparse_int8", "sparse_int4", "compact_int4", "compact_int6"]
WORDS += ["layer", "none", "Norm", "Pick", "Attention", ""]
LATER_KINDS = {
    "gemma4_text": "int8",
    "gpt_oss": "int4",
    "granitemoehybrid": "float16",
    "lfm2_moe": "int8",
    "qwen3_5_moe_text": "float32",
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny):
    """Folders of every encoding and operator. A graph of an older version is never read, so each has today's."""
    root = shutil.copytree(KEPT, tmp_path_factory.mktemp("sound") / "folders")
    for path in root.glob("*/stillshape.json"):
        manifest, graph = json.loads(path.read_text()), build_graph(FusedLayout.of(open_folder(path.parent)))
        replace_graph(path.parent, manifest, onnx.load_from_string(graph))
        path.write_text(json.dumps(manifest))
    for name, precision in LATER_KINDS.items():
        export(tiny(name).folder, root / name, precision=precision)
    return root


def other_number(chance, value):
    return chance.choice([0, 1, -1, value + 1, value - 1, value * 2, value + 16, chance.randrange(40), 2**24, 2**40])


def replace_graph(folder, manifest, model):
    (folder / "model.onnx").write_bytes(graph := model.SerializeToString())
    manifest["details"]["graph"] = {"operators": GRAPH_VERSION, "checksum": checksum(graph)}


def mutate_graph(chance, folder, manifest):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    attributes, tensors = model.graph.node[0].attribute, model.graph.initializer
    attribute, tensor, kind = chance.choice(attributes), chance.choice(tensors), chance.random()
    if kind < 0.1:
        attributes.remove(attribute)
    elif kind < 0.2 and tensor.external_data:
        entry = chance.choice(tensor.external_data[1:])
        entry.value = str(other_number(chance, int(entry.value)))
    elif attribute.type == attribute.STRING:
        attribute.s = chance.choice(WORDS).encode()
    elif attribute.type == attribute.INT:
        attribute.i = other_number(chance, attribute.i)
    else:
        attribute.f = chance.choice([0, -1, 1e38, float("nan")])
    replace_graph(folder, manifest, model)


def mutate_weights(chance, folder, manifest):
    data = bytearray((folder / "weights.bin").read_bytes())
    tensor = chance.choice(list(manifest["details"]["tensors"].values()))
    at = tensor["offset"] + chance.randrange(min(tensor["length"], chance.choice([64, 300, 10**6])))
    for index in range(at, min(at + chance.choice([1, 8, 600]), len(data))):
        data[index] = chance.choice([0, 255, chance.randrange(256)])
    (folder / "weights.bin").write_bytes(data)


def mutate_manifest(chance, folder, manifest):
    details = manifest["details"]
    tensor = chance.choice(list(details["tensors"].values()))
    layers = details["architecture"]["layers"]
    layers = layers if isinstance(layers, list) else [details["architecture"]]  # formats 1 to 5 have a count
    parts = [part for layer in layers for part in (layer, *layer.values()) if isinstance(part, dict)]
    described = chance.choice(parts)
    node = chance.choice([manifest, details["architecture"], described, tensor, details["tensors"]])
    key = chance.choice([key for key in node if key != "details"])
    if type(node[key]) is int and chance.random() < 0.7:
        node[key] = other_number(chance, node[key])
    elif chance.random() < 0.2:
        del node[key]
    else:
        node[key] = chance.choice([None, True, [], [10**6], [3, 3], {}, 1.5, chance.choice(WORDS)])
    details["checksum"] = checksum([details["architecture"], details["tensors"]])
    if chance.random() < 0.5:
        (folder / "model.onnx").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("mutate", [mutate_graph, mutate_weights, mutate_manifest])
def test_mutations_give_errors_only(mutate, sound, tmp_path, monkeypatch):
    if OTHER_BUILD:
        native.usable_kernels()
        monkeypatch.setattr(kernel_library, "library_path", lambda: OTHER_BUILD)
    sources, refused = sorted(path.parent for path in sound.glob("*/stillshape.json")), 0
    for seed in range(MUTATIONS):
        chance = random.Random(seed)
        folder = shutil.copytree(chance.choice(sources), tmp_path / str(seed))
        manifest = json.loads((folder / "stillshape.json").read_text())
        mutate(chance, folder, manifest)
        (folder / "stillshape.json").write_text(json.dumps(manifest))
        try:
            with TextGenerationPipeline(folder, sequence_length=40, num_threads=1 + seed % 2, slots=2) as pipe:
                pipe([[1] * 20, [2]], num_tokens_to_generate=3, logprobs=1)
        except StillshapeError:
            refused += 1
        shutil.rmtree(folder)
    assert MUTATIONS / 20 < refused < MUTATIONS


@pytest.mark.parametrize(
    ("wire", "like", "message"),
    [
        ("3.in.positions", "2.out.y", "input positions is miswired"),
        ("3.in.positions", "3.in.cache", "input positions has the wrong type"),
        ("2.out.y", "3.out.cache", "output y is miswired"),
        ("2.in.x", "2.out.y", "input x is read before it is written"),
        ("2.out.y", "0.out.y", "output y has the wrong size"),
    ],
)
def test_a_miswired_chain_is_refused(sound, tmp_path, wire, like, message):
    """Members 0 to 3 are the rotation, the embedding, the first qkv and its attention."""
    folder = shutil.copytree(sound / "int4", tmp_path / "model")
    manifest = json.loads((folder / "stillshape.json").read_text())
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    attributes = {attribute.name: attribute for attribute in model.graph.node[0].attribute}
    attributes[wire].i = attributes[like].i
    replace_graph(folder, manifest, model)
    (folder / "stillshape.json").write_text(json.dumps(manifest))
    with pytest.raises(StillshapeError, match=message):
        TextGenerationPipeline(folder)("a")


@pytest.mark.parametrize("name", ["stillshape.json", "model.onnx", "weights.bin", "tokenizer.json"])
def test_a_truncated_file_is_named(sound, tmp_path, name):
    folder = shutil.copytree(sound / "int8", tmp_path / "model")
    for size in (folder / name).stat().st_size - 9, 0:
        os.truncate(folder / name, size)
        with pytest.raises(StillshapeError, match=f"{name} is truncated"):
            TextGenerationPipeline(folder)


def test_an_edited_manifest_is_not_trusted(tmp_path):
    manifest = shutil.copytree(KEPT / "int4", tmp_path / "model") / "stillshape.json"
    manifest.write_text(manifest.read_text().replace('"silu"', '"gelu"'))
    with pytest.raises(StillshapeError, match="checksum does not match"):
        TextGenerationPipeline(manifest.parent)
