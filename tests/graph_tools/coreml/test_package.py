"""The folder that an export leaves, and what happens when it cannot be written or read."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stillshape
from stillshape import StillshapeError
from stillshape.folder import list_files, open_folder
from stillshape.graph_tools.coreml.layout import SPEC_FILE, WEIGHTS_FILE
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.coreml.summary import summarize
from tests.support import coreml
from tests.support.tiny import assert_logits_close, random_ids, reference_logits

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    return coreml.export(tiny("llama").folder, tmp_path_factory.mktemp("coreml") / "modèle un", "int4")


@pytest.fixture
def copied(exported, tmp_path):
    return open_folder(shutil.copytree(exported.path, tmp_path / "copy"))


def run_export(before, checkpoint, out, after=""):
    script = f"""import sys, stillshape
{before}
try:
    stillshape.export(sys.argv[1], sys.argv[2], form="coreml", sequence_length=32)
except stillshape.StillshapeError as error:
    sys.exit(f"refused: {{error}}")
{after}"""
    return subprocess.run([sys.executable, "-c", script, checkpoint, out], capture_output=True, text=True)


def test_the_folder_has_what_an_application_needs(exported, tiny):
    beside = ["chat_template.jinja", "config.json", "generation_config.json", "stillshape.json"]
    package = ["model.mlpackage/Manifest.json", SPEC_FILE, WEIGHTS_FILE]
    assert list_files(exported.path) == sorted([*beside, *package, "tokenizer.json", "tokenizer_config.json"])
    assert len({(exported.path / name).stat().st_mode for name in list_files(exported.path)}) == 1

    model = coremltools().models.MLModel(str(exported.path / "model.mlpackage"), skip_model_load=True)
    assert model.user_defined_metadata["co.huggingface.exporters.name"] == tiny("llama").folder.name
    assert Path(model.weights_dir, "weight.bin").exists()
    spec = model.get_spec()
    assert (spec.specificationVersion, spec.description.defaultFunctionName) == (9, "decode")
    prefill, decode = spec.description.functions

    def shapes(features):
        return {feature.name: list(feature.type.multiArrayType.shape) for feature in features}

    assert shapes(prefill.input) == {"input_ids": [64], "positions": [64], "logit_row": [1]}
    assert shapes(decode.input) == {"input_ids": [1], "positions": [1]}
    assert shapes(prefill.output) == shapes(decode.output) == {"logits": [1, 301]}
    assert list(prefill.state) == list(decode.state)
    assert [list(state.type.stateType.arrayType.shape) for state in decode.state] == [[2, coreml.LENGTH, 12]] * 4


def test_the_program_has_fixed_shapes_and_names_that_core_ml_accepts(exported):
    sanitizer = coremltools("converters.mil.mil.passes.defs.preprocess").NameSanitizer("var_")
    program = coreml.load_program(exported)
    program._check_early_error_out_for_invalid_program()
    for function in program.functions.values():
        results = [result for op in function.operations for result in op.outputs]
        assert all(isinstance(size, int | np.integer) for result in results for size in result.shape)
    for function in coremltools().utils.load_spec(str(exported.path / SPEC_FILE)).mlProgram.functions.values():
        operations = function.block_specializations["CoreML8"].operations
        names = [result.name for operation in operations for result in operation.outputs]
        sanitizer.all_names.clear()
        assert [sanitizer.sanitize_name(name) for name in names] == names  # it also renames duplicates


def test_inspect_describes_the_saved_program(exported):
    report = json.loads(json.dumps(stillshape.inspect(exported.path, sequence_length=200)))
    assert (report["form"], report["architecture"], report["sequence_length"]) == ("coreml", "llama", coreml.LENGTH)
    assert {"name": "decode.logits", "dtype": "float32", "shape": [1, 301]} in report["outputs"]
    assert report["cache_bytes"] == 4 * 2 * coreml.LENGTH * 12 * 2
    assert report["stored_values"]["int4"] == 2 * 301 * 72 + 2 * (120 * 72 + 72 * 72 + 3 * 100 * 72)
    assert report["operators"]["linear"] == 11


def test_verify_replays_the_package_and_notices_wrong_weights(tiny, tmp_path):
    checkpoint = tiny("llama").folder
    folder = coreml.export(checkpoint, tmp_path / "out")
    report = stillshape.verify(folder.path, checkpoint)
    assert report["ok"] and report["relative_error"] < 1e-3
    assert report["greedy_tokens_matching"] == report["greedy_tokens"]

    offset = next(offset for offset, blob in Package(folder).blobs.items() if blob.shape == (72, 72))
    np.memmap(folder.path / WEIGHTS_FILE, np.float32, "r+", offset + 64, (72, 72))[:] *= -1
    assert not stillshape.verify(folder.path, checkpoint)["ok"]


def test_defaults_and_a_checkpoint_without_a_tokenizer(tiny, tmp_path):
    checkpoint, model = tiny("gpt2")
    shutil.copytree(checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*", "generation*"))
    folder, ids = coreml.export(tmp_path / "bare", tmp_path / "out", None, None), random_ids(320)
    assert (folder.manifest.precision, stillshape.inspect(folder.path)["sequence_length"]) == ("float16", 320)
    assert_logits_close(coreml.last_logits(folder, ids, 2), reference_logits(model, ids)[-2:], 5e-3)


def test_exporting_again_replaces_the_folder(tiny, copied):
    again = coreml.export(tiny("llama").folder, copied.path, "int8")
    assert again.manifest.files == list_files(again.path) == copied.manifest.files
    assert "int4" not in summarize(again)["stored_values"]


def test_a_folder_of_format_version_1_still_runs():
    expected = json.loads((VERSION_1.parent / "version-1.json").read_text())  # from transformers
    logits = coreml.last_logits(open_folder(VERSION_1), expected["token_ids"], 2)
    assert_logits_close(logits, np.array(expected["last_logits"]), 5e-3)
    assert stillshape.inspect(VERSION_1)["sequence_length"] == 8


def test_export_imports_no_torch_and_says_nothing(tiny, tmp_path):
    check = "assert not {'torch', 'transformers'} & set(sys.modules)"
    result = run_export("", tiny("gpt_neox").folder, tmp_path / "out", check)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_missing_extra_is_named(tiny, tmp_path):
    result = run_export("sys.modules['coremltools'] = None", tiny("gpt2").folder, tmp_path / "out")
    assert result.stderr.startswith("refused: ") and "[coreml]" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("part", ["libmilstoragepython", "libmodelpackage"])
def test_a_missing_native_part_is_named(tiny, tmp_path, part):
    result = run_export(f"sys.modules['coremltools.{part}'] = None", tiny("gpt2").folder, tmp_path / "out")
    assert "lacks its native part" in result.stderr and "disk" not in result.stderr


@pytest.mark.parametrize("limit", [30_000, 150_000])  # too small for either file, and for the weights alone
def test_a_failed_write_leaves_nothing(tiny, tmp_path, limit):
    before = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    result = run_export(before, tiny("gpt2").folder, tmp_path / "out")
    assert result.stderr.startswith("refused: Cannot write"), result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [SPEC_FILE, WEIGHTS_FILE])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "damaged|truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "damaged|truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_damage_is_named(copied, name, damage, message):
    damage(copied.path / name)
    for read in summarize, coreml.replay:
        with pytest.raises(StillshapeError, match=message):
            read(copied)


@pytest.mark.parametrize("name", [SPEC_FILE, WEIGHTS_FILE])
def test_changed_bytes_give_logits_or_a_refusal(tmp_path, name):
    folder = open_folder(shutil.copytree(VERSION_1, tmp_path / "copy"))
    original, random, refusals = (folder.path / name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        content = np.frombuffer(original, np.uint8).copy()
        content[random.integers(len(content), size=3)] = random.integers(256, size=3)
        (folder.path / name).write_bytes(content.tobytes())
        try:
            summarize(folder)
            assert np.isfinite(coreml.last_logits(folder, [1, 2, 3, 4], 2)).all()
        except StillshapeError:
            refusals += 1
    assert refusals > 0
