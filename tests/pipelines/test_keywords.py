"""The pipeline's keywords: their types, and DeepSparse's spellings of them."""

import dataclasses

import pytest

from stillshape import Options, StillshapeError, TextGenerationPipeline
from stillshape.pipelines.options import GenerationOptions
from tests.support.exports import CHECKOUT, run_python


@pytest.fixture(scope="module")
def pipe(tiny):
    theirs = {"num_cores": 1, "batch_size": 1, "prompt_sequence_length": 16, "generation_config": {"max_new_tokens": 6}}
    return TextGenerationPipeline(model=tiny("llama").folder, **theirs)


def test_every_option_is_typed():
    assert set(Options.__annotations__) == {field.name for field in dataclasses.fields(GenerationOptions)}


@pytest.mark.full
def test_mypy_checks_the_options(tmp_path):
    lines = ["from stillshape import TextGenerationPipeline as P", "pipe = P('m', seed=1, stop=['a'])"]
    lines += [
        "pipe.chat([], tools=[], tool_choice='auto')",
        "pipe('a', max_new_token=1)",
        "pipe.stream('a', top_k='1')",
    ]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    report = run_python(
        "-m", "mypy", "--cache-dir", tmp_path, "--follow-imports", "silent", program, cwd=CHECKOUT
    ).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["4", "5"], report


def test_a_deepsparse_line_means_what_ours_does(pipe):
    assert pipe.num_threads == 1
    ours = pipe("Once", deterministic=False, sampling_temperature=0.7, seed=2).generations[0].token_ids
    assert ours != pipe("Once").generations[0].token_ids and len(ours) == 6
    for given in (
        {"do_sample": True, "temperature": 0.7, "streaming": False, "num_return_sequences": 1},
        {"generation_config": {"do_sample": True, "temperature": 5}, "temperature": 0.7},
        {"generation_kwargs": {"do_sample": True, "temperature": 0.7}},
    ):
        assert pipe(prompt="Once", seed=2, **given).generations[0].token_ids == ours


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ({"streaming": True}, r"pipe\.stream"),
        ({"max_length": 9}, "max_new_tokens"),
        ({"generation_config": {"output_scores": True}}, "logprobs"),
        ({"generation_config": "config.json"}, "must be a dict"),
        ({"num_return_sequences": 2}, "several times"),
        ({"temperature": 0.5}, "deterministic=False"),
        ({"do_sample": True, "deterministic": True}, "differ"),
        ({"prompt": "b"}, "not both"),
    ],
)
def test_the_rest_get_our_spelling(pipe, given, ours):
    with pytest.raises(StillshapeError, match=ours):
        pipe("a", **given)
