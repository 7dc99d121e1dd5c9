"""Draft models on the real kernels, through the API, the command line and the server."""

import itertools
import json
import shutil

import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.server.harness import as_command, in_process
from tests.support.exports import run_stillshape
from tests.support.marks import slow_except
from tests.support.tiny import VOCABULARY, build_model, random_ids, reference_greedy, save_checkpoint

PROMPTS = [random_ids(70) + random_ids(count, count) for count in (0, 1, 40, 200)] + [[5], [7, 8, 9] * 9]
OPTIONS = {
    "greedy": {},
    "seeded": {"deterministic": False, "seed": 3, "sampling_temperature": 0.7, "top_p": 0.9},
    "steered": {
        "repetition_penalty": 1.3,
        "logit_bias": {300: 2},
        "num_tokens_to_generate": 30,
        "max_new_tokens": None,
    },
    "schema": {"response_format": {"type": "json_object"}},
    "stopped": {"stop": ["e", "t"], "prompt_logprobs": 1},
}


def make_drafts_pay(loop):
    """Each step of the main model seems to take a second. Returns the rows of each step that the draft model runs."""
    loop._clock = itertools.count().__next__
    engine, rows = loop.engines[1], []
    run = engine.step_for
    engine.step_for = lambda segments, panels: rows.append(len(segments)) or run(segments, panels)
    return rows


def answers(pipe, **options):
    generations = pipe(PROMPTS, **{"max_new_tokens": 60, "logprobs": VOCABULARY} | options).generations
    return [(each.text, each.token_ids, each.logprobs, each.finish_reason) for each in generations]


@pytest.fixture(scope="module")
def main(tiny):
    return tiny("llama").folder


@pytest.fixture(scope="module")
def drafts(main, tiny, tmp_path_factory):
    def variant(**changes):
        return save_checkpoint(build_model("llama", **changes), tmp_path_factory.mktemp("draft"))

    return {
        "its own int4": main,
        "another architecture": tiny("gpt2").folder,
        "portable": stillshape.export(main, tmp_path_factory.mktemp("draft") / "out", form="portable"),
        "padded further": variant(vocab_size=VOCABULARY + 40),
        "shorter": variant(max_position_embeddings=80),
    }


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "draft",
    slow_except(["its own int4"], ["its own int4", "another architecture", "portable", "padded further", "shorter"]),
)
def test_text_and_logprobs_are_identical(main, drafts, draft, options):
    pipe = TextGenerationPipeline(main, draft_model=drafts[draft], slots=3)
    batches = make_drafts_pay(pipe._loop)
    assert answers(pipe, **OPTIONS[options]) == answers(
        TextGenerationPipeline(main, speculate=False), **OPTIONS[options]
    )
    assert batches


def test_a_main_model_that_is_padded_further(main, drafts):
    options = {"logit_bias": {VOCABULARY + 9: 6}}
    pipe = TextGenerationPipeline(drafts["padded further"], draft_model=main)
    batches, expected = make_drafts_pay(pipe._loop), answers(pipe, speculate=False, **options)
    assert answers(pipe, **options) == expected
    assert batches and any(VOCABULARY + 9 in token_ids for _, token_ids, _, _ in expected)


def test_drafts_save_steps_and_agree_with_transformers(tiny, main):
    pipe, steps = TextGenerationPipeline(main, precision="float32", draft_model=main), []
    make_drafts_pay(pipe._loop)
    run = pipe._loop.engines[0].step
    pipe._loop.engines[0].step = lambda segments: steps.append(segments) or run(segments)
    tokens = [token.token_id for token in pipe.stream(PROMPTS[0], num_tokens_to_generate=60)]
    assert tokens == reference_greedy(tiny("llama").model, PROMPTS[0], 60)
    assert len(steps) < 45
    assert pipe._model.draft_folder.manifest.precision == "int4"


def test_another_vocabulary_is_refused(main, drafts, tmp_path):
    swapped = shutil.copytree(main, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"!": 1, '"': 0}
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    bare = shutil.copytree(drafts["padded further"], tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for draft, message in (
        (swapped, "token 0 is '\"' in the draft and '!'"),
        (bare, "341 tokens and the main model 301"),
    ):
        with pytest.raises(StillshapeError, match=f"another vocabulary: .*{message}"):
            TextGenerationPipeline(main, draft_model=draft)


@pytest.mark.parametrize("draft", ["./absent", "", 5])
def test_a_draft_that_is_no_model_is_named_as_the_cause(main, draft):
    with pytest.raises(StillshapeError, match="The draft model cannot be used"):
        TextGenerationPipeline(main, draft_model=draft)


def test_a_main_model_whose_text_could_change_is_refused(main, drafts):
    with pytest.raises(StillshapeError, match="needs the main model in the fused form"):
        TextGenerationPipeline(drafts["portable"], draft_model=main)


def test_the_two_must_fit_in_memory_together(main, monkeypatch):
    alone = TextGenerationPipeline(main, slots=1)._loop.capacity.cache_bytes
    weights = stillshape.inspect(main)["weights_bytes"]
    monkeypatch.setattr("stillshape.pipelines.engines.memory.usable_memory", lambda: int(1.7 * alone) + weights)
    assert TextGenerationPipeline(main, slots=1).slots == 1
    with pytest.raises(StillshapeError, match=r"draft model cannot be used.*does not fit in memory"):
        TextGenerationPipeline(main, slots=1, draft_model=main)


@pytest.mark.parametrize("fault", [RuntimeError("out of cheese"), KeyboardInterrupt()], ids=repr)
def test_a_fault_in_the_draft_ends_that_call_only(main, fault):
    pipe = TextGenerationPipeline(main, draft_model=main)
    make_drafts_pay(pipe._loop)
    engine, calls = pipe._loop.engines[1], itertools.count()
    run = engine.step_for

    def step(segments, panels):
        logits = run(segments, panels)
        if next(calls) == 3:
            raise fault
        return logits

    engine.step_for = step
    with pytest.raises((StillshapeError, KeyboardInterrupt), match=r"^(The draft model failed: out of cheese)?$"):
        answers(pipe)
    assert answers(pipe) == answers(pipe, speculate=False)


@pytest.mark.slow
def test_the_commands_take_a_draft(main, tmp_path):
    (prompts := tmp_path / "in.jsonl").write_text('"an old"\n')
    commands = [["generate", main, "an old"], ["chat", main]]
    for command in commands:
        plain, drafted = (
            run_stillshape(*command, "--max-new-tokens", 20, *flags, input="Hi\n")
            for flags in ([], ["--draft-model", main])
        )
        assert plain.stdout.strip() and (drafted.returncode, drafted.stdout) == (0, plain.stdout)
    for command in *commands, ["generate", main, "--input", prompts, "--output", tmp_path / "out"]:
        done = run_stillshape(*command, "--draft-model", tmp_path / "absent", input="")
        assert done.returncode == 1 and "The draft model cannot be used" in done.stderr


def test_the_server_drafts_for_its_requests_together(main):
    with in_process(main, draft_model=str(main)) as api:
        batches = make_drafts_pay(api.model.loop)
        body = {"model": "tiny", "prompt": PROMPTS[:3], "max_tokens": 40, "temperature": 0}
        choices = api.call("/v1/completions", body).json["choices"]
    expected = TextGenerationPipeline(main, precision="float32", speculate=False)(PROMPTS[:3], max_new_tokens=40)
    assert [choice["text"] for choice in choices] == [generation.text for generation in expected.generations]
    assert max(batches) == 3


def test_the_server_names_its_draft(main, tmp_path):
    with as_command(tmp_path / "log", main, "--draft-model", main):
        assert "drafts from" in (tmp_path / "log").read_text()
