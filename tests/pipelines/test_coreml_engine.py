"""The Core ML engine. Apple's runtime runs only in the last test, on macOS; the others put the replay in its place."""

import platform
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stillshape
from stillshape import StillshapeError
from stillshape.folder import open_folder
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.coreml.replay import Replay
from stillshape.pipelines.engines.coreml import open_engine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment
from tests.support import coreml
from tests.support.tiny import assert_logits_close, random_ids, reference_greedy, reference_logits


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return coreml.export(tiny("gpt2").folder, tmp_path_factory.mktemp("coreml") / "gpt2")


@pytest.fixture
def native(monkeypatch, tmp_path):
    """Stands in for coremltools' native bindings alone, so that its Python layer checks our calls as on macOS."""
    calls = []

    def check_array(array):  # the bindings take no other kind
        assert array.dtype in (np.int32, np.float32) and array.flags.writeable

    class State(dict):
        def read_state(self, name):
            return self[name].copy()

        def write_state(self, name, value):
            check_array(value)
            self[name] = value

    class ModelProxy:
        def __init__(self, path, units, function, hints, asset):
            calls.append((function, units))
            assert path.endswith(".mlmodelc")
            self.function, self.replay = function, Replay(Package(open_folder(Path(path))))

        @staticmethod
        def compileModel(package):
            calls.append("compile")
            return str(shutil.copytree(Path(package).parent, Path(tempfile.mkdtemp(dir=tmp_path), "model.mlmodelc")))

        def newState(self):
            return State(self.replay.new_state())

        def predict(self, inputs, state):
            for array in inputs.values():
                check_array(array)
            return self.replay.predict(self.function, inputs, state)

    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(coremltools("models._compiled_model"), "_MLModelProxy", ModelProxy)
    for module in "models._compiled_model", "models.utils":
        monkeypatch.setattr(coremltools(module), "_macos_version", lambda: (15, 1))
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", types.SimpleNamespace(_MLModelProxy=ModelProxy))
    return types.SimpleNamespace(calls=calls, proxy=ModelProxy)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.data())
def test_any_steps_give_the_logits_of_the_whole_sequence(tiny, folder, data):
    engine, held = coreml.replay(folder, slots=2), [[], []]
    for step in range(4):
        if data.draw(st.booleans()):
            source = data.draw(st.integers(0, 1))
            held[1 - source] = held[source][: data.draw(st.integers(0, len(held[source])))]
            engine.copy_prefix(source, 1 - source, len(held[1 - source]))
        segments, expected = [], []
        for slot in data.draw(st.permutations([0, 1])):
            start = min(len(held[slot]) - data.draw(st.integers(0, len(held[slot]))), coreml.LENGTH - 1)
            count = min(data.draw(st.sampled_from([1, 2, 33, 64, 65])), coreml.LENGTH - start)
            wanted = data.draw(st.integers(0, min(count, 3)))
            held[slot] = held[slot][:start] + random_ids(count, seed=2 * step + slot)
            segments.append(Segment(slot, start, held[slot][start:], wanted))
            expected.append(reference_logits(tiny("gpt2").model, held[slot])[start + count - wanted :])
        logits, expected = engine.step(segments), np.concatenate(expected)
        np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.parametrize(("release", "named"), [("", platform.system()), ("14.7.1", "macOS 14.7.1")])
def test_elsewhere_it_says_that_it_needs_macos_before_converting(tiny, monkeypatch, tmp_path, release, named):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), ""))
    with pytest.raises(StillshapeError, match=f"needs macOS 15 or later, and this is {named}"):
        stillshape.TextGenerationPipeline(tiny("gpt2").folder, engine_type="coreml")
    assert not list(tmp_path.rglob("*.mlpackage"))


def test_the_pipeline_drives_coremltools(tiny, folder, native):
    prompts = [random_ids(70), random_ids(3, seed=1)]
    for model_path in folder.path, tiny("gpt2").folder:
        pipe = stillshape.TextGenerationPipeline(model_path, engine_type="coreml", sequence_length=90, slots=2)
        found = [generation.token_ids for generation in pipe(prompts, num_tokens_to_generate=6).generations]
        assert found == [reference_greedy(tiny("gpt2").model, prompt, 6) for prompt in prompts]
    assert_logits_close(pipe.logits(prompts[0]), reference_logits(tiny("gpt2").model, prompts[0]))


def test_a_prefix_is_copied_through_the_state_interface(tiny, folder, native):
    engine, ids = open_engine(folder, EngineSettings(50, 1, slots=2)), random_ids(20)
    engine.step([Segment(0, 0, ids, 0)])
    engine.copy_prefix(0, 1, 15)
    assert_logits_close(engine.step([Segment(1, 15, ids[15:], 1)]), reference_logits(tiny("gpt2").model, ids)[-1:])


def test_a_package_is_compiled_once_and_again_when_it_changes(tiny, native, tmp_path):
    folder = coreml.export(tiny("gpt2").folder, tmp_path / "out", "int8", 16)
    open_engine(folder, EngineSettings(16, 1))
    open_engine(folder, EngineSettings(16, 1, options={"compute_units": "all"}))
    loads = [(function, units) for units in ("CPU_AND_GPU", "ALL") for function in ("prefill", "decode")]
    assert native.calls == ["compile", *loads]
    open_engine(coreml.export(tiny("gpt2").folder, folder.path, "int4", 16), EngineSettings(16, 1))
    assert native.calls.count("compile") == 2


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (EngineSettings(101, 1), "holds 100 positions.*export again"),
        (EngineSettings(100, 1, slots=10**8), "memory"),
        (EngineSettings(100, 1, options={"compute_units": "gpu"}), "Choose from: cpu_and_gpu"),
        (EngineSettings(100, 1, options={"compute_unit": "all"}), "Did you mean 'compute_units'"),
    ],
)
def test_bad_settings_are_refused_before_compiling(folder, native, asked, message):
    with pytest.raises(StillshapeError, match=message):
        open_engine(folder, asked)
    assert native.calls == []


def test_a_failure_in_core_ml_is_reported_and_not_cached(folder, native, monkeypatch):
    def fail(package):
        raise RuntimeError("error code -14")

    with monkeypatch.context() as patch:
        patch.setattr(native.proxy, "compileModel", fail)
        with pytest.raises(StillshapeError, match="could not compile the package: error code -14"):
            open_engine(folder, EngineSettings(16, 1))
    assert open_engine(folder, EngineSettings(16, 1)).step([Segment(0, 0, [1], 1)]).shape == (1, 301)


def test_another_engine_points_to_this_one(folder):
    with pytest.raises(StillshapeError, match="coreml"):
        stillshape.TextGenerationPipeline(folder.path, engine_type="onnxruntime")


@pytest.mark.skipif(sys.platform != "darwin", reason="Apple's runtime needs macOS")
@pytest.mark.parametrize("units", ["cpu_only", "cpu_and_gpu"])
@pytest.mark.parametrize("precision", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_apples_runtime_agrees_with_the_replay(tiny, tmp_path, name, precision, units):
    folder, ids = coreml.export(tiny(name).folder, tmp_path / "out", precision), random_ids(90)
    engine = open_engine(folder, EngineSettings(coreml.LENGTH, 1, options={"compute_units": units}))
    assert_logits_close(engine.step([Segment(0, 0, ids, 10)]), coreml.last_logits(folder, ids, 10), 0.02)
    pipe = stillshape.TextGenerationPipeline(folder.path, engine_type="coreml", engine_options={"compute_units": units})
    assert len(pipe(ids[:70], num_tokens_to_generate=8).generations[0].token_ids) == 8
