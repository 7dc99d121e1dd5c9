"""Real models, optimum itself, and a model over 2 GB."""

import copy
import functools
import os
import subprocess

import numpy as np
import onnx
import pytest
import torch
import transformers

import stillshape
from stillshape.graph_tools.foreign.optimum_export import TESTED_MODEL_TYPES
from tests.support.exports import (
    CHECKOUT,
    ENGINES,
    KEPT,
    cases_of,
    copy_sample,
    edit_config,
    open_pipeline,
    optimum_python,
    run_python,
)
from tests.support.tiny import (
    END_TOKEN_ID,
    VOCABULARY,
    assert_logits_close,
    build_model,
    random_ids,
    reference_greedy,
    reference_logits,
    save_checkpoint,
)

pytestmark = pytest.mark.full

PROMPT = "The old harbour town had two bakeries, one ferry and a clock that ran slow. " * 2 + "Every morning, the baker"


@pytest.fixture(scope="module")
def optimum():
    """optimum-cli on the PATH, from an environment of its own: it holds transformers at version 4."""
    commands = optimum_python().parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{commands}")
        yield commands / "optimum-cli"


@pytest.fixture(scope="module")
def real(optimum, tmp_path_factory):
    """real(hub id) -> optimum's export, and transformers' greedy text."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("export")
        subprocess.run(
            [optimum, "export", "onnx", "--model", name, "--task", "text-generation-with-past", folder], check=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=False, max_new_tokens=40)
        return folder, tokenizer.decode(ids[0], skip_special_tokens=True)

    return make


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("route", ["optimum", "ours"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_match_transformers(real, name, route, engine, tmp_path):
    folder, expected = real(name)
    if route == "ours":
        folder = stillshape.export(name, tmp_path / "out", form="portable") if engine == "onnxruntime" else name
    with open_pipeline(folder, engine, 128) as pipe:
        assert pipe(PROMPT, max_new_tokens=40).sequences[0] == expected


def test_gpt2_on_our_kernels_stays_close(real):
    folder, _ = real("openai-community/gpt2")
    report = stillshape.verify(folder, "openai-community/gpt2", precision="int8")
    assert report["ok"] and report["kl"] < 0.01


ROTARY = {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
OWN_FIELDS = {
    **dict.fromkeys(("gemma", "glm", "helium"), ROTARY | {"head_dim": 16}),
    "falcon": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


@pytest.mark.parametrize(
    ("model_type", "engine"),
    sorted({*((name, "onnxruntime") for name in TESTED_MODEL_TYPES), *(("olmo", engine) for engine in ENGINES)}),
)
def test_an_architecture_with_no_patch_runs_through_optimum(optimum, model_type, engine, tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        initializer_range=0.2,
        eos_token_id=END_TOKEN_ID,
        pad_token_id=None,
        **sizes | copy.deepcopy(OWN_FIELDS.get(model_type, ROTARY)),  # a config writes into its rope_parameters
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    folder, ids = save_checkpoint(model, tmp_path_factory.mktemp(model_type)), random_ids(40)
    with open_pipeline(folder, engine, 64, precision="float32") as pipe:
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), 1e-4)
        assert list(pipe([ids], num_tokens_to_generate=9).generations[0].token_ids) == reference_greedy(model, ids, 9)
    if engine == "onnxruntime":
        assert open_pipeline(folder).precision == "int8"


def test_a_longrope_export_is_right_up_to_its_limit(optimum, tmp_path):
    factors = {"short_factor": [1.5] * 6, "long_factor": [8.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    model = build_model("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    folder, exported, ids = save_checkpoint(model, tmp_path / "checkpoint"), tmp_path / "onnx", random_ids(32)
    edit_config(folder, ["rope_parameters"], rope_theta=500.0, rope_scaling={"type": "longrope", **factors})
    subprocess.run(
        [optimum, "export", "onnx", "-m", folder, "--task", "text-generation-with-past", exported], check=True
    )
    with open_pipeline(exported) as pipe:
        assert pipe.sequence_length == 32
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), 1e-4)


def test_the_codegen_example_on_a_tiny_codegen(optimum, tiny, tmp_path):
    folder = tiny("codegen").folder
    recipe = CHECKOUT / "examples" / "codegen" / "recipe.py"
    done = run_python(recipe, "--model", folder, "--work", tmp_path, env=os.environ | {"PYTHONUTF8": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("def hello_world():") == 2
    assert stillshape.verify(tmp_path / "static", folder)["ok"]


# Everything that `rewrite` does but its self-check, which must read the weights in order to run them.
PASSES_ALONE = """
import pathlib, sys
from stillshape.graph_tools import fix_shapes
from stillshape.graph_tools.onnx_files import static_graph
from stillshape.graph_tools.onnx_files import reading
from stillshape.graph_tools.foreign import rewriting
from stillshape.graph_tools.onnx_files import saving

graph = reading.read_graph(pathlib.Path(sys.argv[1]))
for apply in rewriting.PASSES:
    apply(graph)
fix_shapes(graph, 48)
saving.save(graph, saving.ExternalDataFile(pathlib.Path(sys.argv[2])), static_graph.Lengths(48, 8))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def test_a_model_over_2_gb(tmp_path):
    """The sample's feed-forward layers are widened with neurons that add nothing, so its answers still hold."""
    path = copy_sample("current-llama", tmp_path / "export") / "model.onnx"
    model = onnx.load(path)
    with path.with_name("model.onnx_data").open("wb") as file:
        for tensor in model.graph.initializer:
            if 128 in tensor.dims:
                values = onnx.numpy_helper.to_array(tensor)
                values = np.pad(values, [(0, 1_500_000 if size == 128 else 0) for size in values.shape])
                tensor.dims[:] = values.shape
                onnx.external_data_helper.set_external_data(tensor, "model.onnx_data", file.tell(), values.nbytes)
                tensor.ClearField("raw_data")
                file.write(values.data)
        assert file.tell() > 2**31
    del model.graph.value_info[:]
    path.write_bytes(model.SerializeToString())

    (tmp_path / "passes").mkdir()
    peak = int(run_python("-c", PASSES_ALONE, path, tmp_path / "passes").stdout) * 1024
    print(f"the passes peaked at {peak / 1e6:.0f} MB")
    assert peak < 500e6
    (tmp_path / "passes" / "weights.bin").unlink()

    out = stillshape.rewrite(path.parent, tmp_path / "out", 48, chunk_length=8)
    path.with_name("model.onnx_data").unlink()
    case = cases_of(KEPT / "current-llama")[1]
    with open_pipeline(out) as pipe:
        assert list(pipe([case["prompt_ids"]], max_new_tokens=8).generations[0].token_ids) == case["greedy_ids"][:8]
    assert (out / "weights.bin").stat().st_size > 2**31
    (out / "weights.bin").unlink()
