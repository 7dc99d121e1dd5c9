"""Folders that the exporters' own tools make here and now, of every architecture that each can export."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import stillshape
from benchmarks.models import download
from stillshape.graph_tools.foreign.transformers_4 import old_rope_fields
from tests.support import tiny
from tests.support.exports import (
    assert_expected,
    assert_expected_but_for_rounding,
    open_pipeline,
    optimum_python,
    tool_environment,
)

pytestmark = pytest.mark.full

OPTIMUM = [
    *("codegen", "gemma2", "gemma3-scaled", "gpt2", "gpt_neox", "gpt_neox-sequential", "gptj", "granite", "llama3"),
    *("llama-biased", "mistral", "olmo2", "opt", "opt-350m", "opt-bare", "phi", "phi3", "qwen2-window", "qwen3-yarn"),
    "smollm3",
]
GENAI = [
    *(f"{name},fp32" for name in ("gemma2", "granite", "granite4-dense", "llama3", "llama-biased", "phi", "phi3")),
    *("qwen2-window,fp32", "qwen3,fp32", "llama,fp32,fuse_qkv=false,fuse_mlp_gate_up=true,prune_lm_head=true"),
    *("llama,int8", "llama,int4,is_symmetric=false", "llama,int4,use_qdq=true", "llama,int4,block_size=64"),
    *("llama,int4,op_types_to_quantize=MatMul/Gather", "llama-linear,int4,algo_config=k_quant_mixed", "phi3,int4"),
]
EXPORT = """
import sys
from optimum.exporters.onnx import main_export
for checkpoint in sys.argv[1:]:
    main_export(checkpoint, checkpoint + "-onnx", task="text-generation-with-past", do_validation=False)
"""


def run_optimum(*checkpoints):
    subprocess.run([optimum_python(), "-c", EXPORT, *checkpoints], check=True)


def run_genai(*jobs):
    python = tool_environment("genai", "torch==2.13.0", "onnxruntime-genai==0.18.0", "transformers", "onnx", "onnx_ir")
    subprocess.run([python, Path(__file__).with_name("make_genai.py"), *jobs], check=True)


def for_transformers_4(folder):
    config, settings = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    rope = config.pop("rope_parameters", None) or {}
    if "full_attention" in rope:
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    (folder / "config.json").write_text(json.dumps(config | old_rope_fields({"rope_parameters": rope})))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


@pytest.fixture(scope="module")
def optimum_exports(tmp_path_factory):
    home = tmp_path_factory.mktemp("optimum")
    run_optimum(*(for_transformers_4(tiny.save_checkpoint(tiny.build_model(name), home / name)) for name in OPTIMUM))
    return home


@pytest.fixture(scope="module")
def genai_folders(tmp_path_factory):
    home, jobs = tmp_path_factory.mktemp("genai"), []
    for index, (name, *options) in enumerate(job.split(",") for job in GENAI):
        # ONNX Runtime's attention needs heads of a multiple of 16, in the part that rotates too.
        sizes = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 64}
        sizes |= {"hidden_size": 64} if name == "gemma2" else {}  # the builder rounds its root to two decimals
        checkpoint = tiny.save_checkpoint(tiny.build_model(name, **sizes), home / name)
        jobs.append(",".join([str(checkpoint), str(home / str(index)), *options]))
    run_genai(*jobs)
    return {job: home / str(index) for index, job in enumerate(GENAI)}


@pytest.mark.parametrize("name", OPTIMUM)
def test_optimums_export_is_lifted_to_the_checkpoints_own_weights(name, optimum_exports, tmp_path):
    lifted = stillshape.export(optimum_exports / f"{name}-onnx", tmp_path / "lifted", precision="float32")
    converted = stillshape.export(optimum_exports / name, tmp_path / "converted", precision="float32")
    assert (lifted / "weights.bin").read_bytes() == (converted / "weights.bin").read_bytes()
    # optimum's Gemma 2 has no soft cap in its attention.
    model = tiny.build_model(name, **({"attn_logit_softcapping": None} if name == "gemma2" else {}))
    ids = tiny.random_ids(80)
    tiny.assert_logits_close(open_pipeline(lifted).logits(ids), tiny.reference_logits(model, ids))


@pytest.mark.parametrize("job", GENAI)
def test_genais_folder_decodes_as_in_its_own_runtime(job, genai_folders, tmp_path):
    folder, is_float = genai_folders[job], "fp32" in job
    lifted = stillshape.export(folder, tmp_path / "lifted", precision="float32" if is_float else None)
    for model, share in (folder, 0.02), (lifted, 0.1):
        with open_pipeline(model, sequence_length=64) as pipe:
            assert_expected(pipe, folder) if is_float else assert_expected_but_for_rounding(pipe, folder, share)


def test_a_real_models_exports_are_lifted_to_the_same_files_as_its_checkpoint(tmp_path):
    """So they run exactly as fast."""
    snapshot = download("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"])
    checkpoint = Path(shutil.copytree(snapshot, tmp_path / "smol"))
    run_optimum(checkpoint)
    run_genai(f"{checkpoint},{tmp_path / 'genai'},fp32")
    converted = stillshape.export(checkpoint, tmp_path / "converted")
    for export in tmp_path / "smol-onnx", tmp_path / "genai":
        lifted = stillshape.export(export, tmp_path / "lifted")
        for name in "weights.bin", "model.onnx":
            assert (lifted / name).read_bytes() == (converted / name).read_bytes()
