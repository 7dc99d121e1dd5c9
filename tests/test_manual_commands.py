"""Each block of commands in the manual runs as it is written, with small files under the names that it uses."""

import json
import shlex
import shutil

import pytest
import transformers

from tests.graph_tools.checkpoint.test_lora import save_adapter
from tests.server.harness import as_command
from tests.support.exports import CHECKOUT, KEPT, run_python, run_stillshape
from tests.support.scripted import chat_checkpoint
from tests.test_manual import blocks, output_of

pytestmark = pytest.mark.full

BLOCKS = {
    f"{page.stem}-{number}": commands
    for page in sorted(CHECKOUT.glob("docs/*.md"))
    for number, block in enumerate(blocks(page, "console"))
    if (
        commands := [
            shlex.split(line, comments=True)[1:]
            for line in block.splitlines()
            if line.startswith("stillshape ") and "--ray-address" not in line  # test_replicas.py has a cluster
        ]
    )
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat_checkpoint(tmp_path / "MODEL")
    # Wide, so that its scales leave room for few bits, and with small weights, so that pruning does not ruin it.
    config = transformers.AutoConfig.from_pretrained("MODEL", hidden_size=384, intermediate_size=512, head_dim=64)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("MODEL")
    shutil.copytree(KEPT / "legacy-gpt2", "ONNX_FOLDER")
    (tmp_path / "prompts.jsonl").write_text(*blocks("docs/cli.md", "json"))
    for name in "rows.csv", "reviews.csv":
        (tmp_path / name).write_text("id,text\n1,It works.\n2,It broke.\n")
    (tmp_path / "text.txt").write_text("The tide came in, and the old ferry left the harbour. " * 200)
    (tmp_path / "other.txt").write_text("A heron stood in the reeds until the light was gone. " * 40)
    return tmp_path


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_of_commands(folder, block):
    for command, *arguments in BLOCKS[block]:
        if command == "serve":
            with as_command(folder / "log", *arguments) as api:
                assert api.call("/v1/models").json["data"]
        else:
            output_of(run_stillshape(command, *arguments, cwd=folder))
            if "--output" in arguments:
                assert (folder / arguments[arguments.index("--output") + 1]).stat().st_size


def test_the_adapter_example(tiny, folder):
    base = shutil.copytree(tiny("llama")[0], "org/base")
    save_adapter(base, folder / "my-adapter")
    (example,) = blocks("docs/formats.md", "python")
    lines = [f"print({line.partition('#')[0]}.logits([1, 2])[-1].tolist())" for line in example.splitlines()]
    program = "\n".join(["from stillshape import TextGenerationPipeline", *lines])
    named, given = map(json.loads, output_of(run_python("-c", program, cwd=folder)).splitlines())
    assert named == given
