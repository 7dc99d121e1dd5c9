"""`stillshape generate --input --output`."""

import codecs
import hashlib
import json
import random
import shutil
import subprocess
import sys
import time

import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli.generate import generate
from stillshape.graph_tools.source import find_source
from stillshape.pipelines.commands.batch_results import open_results
from tests.support.exports import CHECKOUT

HELLO = [{"role": "user", "content": "Hi"}]
CLEAN = '{"prompt": "café \u2028 🦉"}\n{"prompt": "two"}\n'


@pytest.fixture
def batch(tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(content=None, model=None, **flags):
        if content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        generate(
            str(model or tiny("llama").folder),
            **{"source": source, "target": target, "max_new_tokens": 6} | flags,
            threads=1,
        )
        return run.records()

    run.source, run.target = source, target
    run.records = lambda: [json.loads(line) for line in target.read_bytes().splitlines()]
    return run


def texts(records):
    return [record["generation"]["text"] for record in records]


def as_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def test_each_kind_of_line_gets_the_librarys_answer_in_order(batch, tiny):
    options = {"max_new_tokens": 40, "deterministic": False, "seed": 3}
    records = batch(
        as_lines([{"prompt": "a", "id": 7, "options": options}, "b", {"prompt": [1, 2]}, {"messages": HELLO}])
    )
    with TextGenerationPipeline(tiny("llama").folder, num_threads=1, max_new_tokens=6) as pipe:
        expected = [pipe("a", **options), pipe("b"), pipe([1, 2]), pipe.chat(HELLO)]
    assert texts(records) == [output.generations[0].text for output in expected]
    assert [record["line"] for record in records] == [1, 2, 3, 4]
    assert records[0]["id"] == 7


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        2 * codecs.BOM_UTF8 + CLEAN.encode().replace(b"\n", b"\n" + codecs.BOM_UTF8),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
    ],
    ids=["bom", "utf-16", "unmarked-utf-16", "joined", "crlf", "cr", "blank-lines", "no-last-newline"],
)
def test_files_as_people_save_them(batch, tmp_path, content):
    expected = texts(batch(CLEAN))
    batch.target.unlink()
    assert texts(batch(content)) == expected


BAD_LINES = {
    b'{"prompt": "a"': "Not valid JSON",
    b'{"prompt": "caf\xe9"}': "UTF-8",
    b"[" * 100_000: "Not valid JSON",
    b"3": "must be an object",
    b'{"text": "a"}': "'prompt' or 'messages'",
    b'{"prompt": "\\ud800"}': "Unicode",
    b'{"prompt": ["a", "b"]}': "integer",
    b'{"prompt": "a", "max_tokens": 2, "max_new_tokens": 3}': "differ",
    b'{"prompt": "a", "max_new_token": 2}': "max_new_tokens",
    b'{"prompt": "a", "top_k": 2}': "deterministic",
    b'{"prompt": "a", "error": 2}': "clash",
    b'{"prompt": "%s"}' % (b"x" * 400): "sequence_length",
}


def test_bad_lines_are_reported_by_number_and_only_they_run_again(batch, capsys):
    with pytest.raises(StillshapeError, match=f"{len(BAD_LINES)} of the lines failed"):
        batch(b"\n".join([b'"first"', b"", *BAD_LINES, b'"last"']))
    first, *failed, last = batch.records()
    printed = capsys.readouterr().err
    for number, (record, reason) in enumerate(zip(failed, BAD_LINES.values(), strict=True), 3):
        assert reason in record["error"]
        assert f"line {number}: {record['error']}" in printed
    again = batch(b"\n".join([b'"first"', b"", *[b'"mended"'] * len(BAD_LINES), b'"last"']))
    assert (again[0], again[-1]) == (first, last)  # timings included
    assert len(texts(again)) == len(BAD_LINES) + 2


@pytest.mark.parametrize("cut", [1, 5, 40, -1])
def test_a_torn_last_record_is_written_again(batch, cut):
    expected = texts(batch(CLEAN))
    first, second = batch.target.read_bytes().splitlines(keepends=True)
    batch.target.write_bytes(second + first[:cut])
    assert texts(batch()) == expected
    assert batch.target.read_bytes().endswith(second)


def test_resuming_after_a_kill(batch, tiny):
    expected = texts(batch(as_lines(f"prompt {index}" for index in range(150)), max_new_tokens=60))
    batch.target.unlink()
    flags = ["--input", batch.source, "--output", batch.target, "--max-new-tokens", "60", "--threads", "1"]
    with subprocess.Popen([sys.executable, "-m", "stillshape", "generate", tiny("llama").folder, *flags]) as process:
        while process.poll() is None and not (batch.target.exists() and batch.target.read_bytes().count(b"\n") > 2):
            time.sleep(0.002)
        process.kill()
    kept = batch.target.read_bytes().split(b"\n")[:-1]
    assert 2 < len(kept) < 150
    assert texts(batch(max_new_tokens=60)) == expected
    assert set(kept) <= set(batch.target.read_bytes().split(b"\n"))


def test_nothing_of_the_users_is_overwritten(batch):
    batch(CLEAN)
    results = batch.target.read_bytes()
    for content, flags in (CLEAN, {"max_new_tokens": 7}), (CLEAN.replace("two", "2"), {}):
        with pytest.raises(StillshapeError, match="another prompt, model or options"):
            batch(content, **flags)
    assert batch.target.read_bytes() == results
    with open_results(batch.target), pytest.raises(StillshapeError, match="Another run"):
        batch()
    with pytest.raises(StillshapeError, match="same file"):
        batch(target=batch.source)
    for notes in b"my notes", b'{"line": 3}\n':
        batch.target.write_bytes(notes)
        with pytest.raises(StillshapeError, match="not a batch's output"):
            batch()
        assert batch.target.read_bytes() == notes


def test_misuse(batch, tmp_path):
    for flags, reason in [
        ({"content": "\n"}, "no prompts"),
        ({"content": CLEAN.encode("utf-16")[:-1]}, "UTF-8"),
        ({"content": CLEAN, "target": None}, "go together"),
        ({"prompt": "a"}, "go together"),
        ({"target": tmp_path}, "ordinary file"),
        ({"target": tmp_path / "no" / "folder"}, "Cannot write"),
    ]:
        with pytest.raises(StillshapeError, match=reason):
            batch(**flags)


def test_lines_as_a_table_exports_them(batch):
    lines = [{"prompt": "a", "messages": None, "max_new_tokens": count} for count in (2.0, None)]
    assert [len(record["generation"]["token_ids"]) for record in batch(as_lines(lines))] == [2, 6]


def test_another_model_of_the_same_name_does_not_inherit_answers(batch, tiny, tmp_path):
    first, moved, other = (tmp_path / place / "final" for place in "abc")
    for source, folder in ("llama", first), ("llama", moved), ("mistral", other):
        shutil.copytree(tiny(source).folder, folder)
    records = batch(CLEAN, model=first)
    assert batch(model=moved) == records  # timings included
    with pytest.raises(StillshapeError, match="another prompt, model or options"):
        batch(model=other)


def test_an_output_that_knows_its_model_by_name_only_is_refused(batch, tiny, tmp_path):
    """The record is as the release of format version 1 wrote it, but for its generation."""
    batch.target.write_text(
        before := as_lines([{"line": 2, "generation": {"text": "kept"}, "fingerprint": "e39fc9334b5e6bff"}])
    )
    with pytest.raises(StillshapeError, match=r"by name only\. Give a new file"):
        batch('"one"\n"two"\n', model=shutil.copytree(tiny("llama").folder, tmp_path / "final"))
    assert batch.target.read_text() == before


@pytest.mark.parametrize("seed", range(5))
def test_answers_follow_their_lines_when_bad_ones_go_and_others_move(batch, seed):
    chance = random.Random(seed)
    good = [json.dumps(chance.choice("abcd")) for _ in range(6)]
    with pytest.raises(StillshapeError, match="2 of the lines failed"):
        batch("\n".join(chance.sample([*good, '{"prompt"', "3"], 8)))
    answers = [record["generation"] for record in batch.records() if "error" not in record]
    records = batch("\n".join(lines := chance.sample([*good, '"new"'], 7)))
    assert [record["line"] for record in records] == list(range(1, 8))
    assert all(answer in [record["generation"] for record in records] for answer in answers)
    batch.target.unlink()
    assert texts(batch("\n".join(lines))) == texts(records)


ITEMS = [{"prompt": "café\n", "id": 1}, {"messages": HELLO}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ITEMS),
        json.dumps(ITEMS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(ITEMS).replace("}, {", "},\n {"),
        "".join(json.dumps(item, indent=2) + "\n" for item in ITEMS),
    ],
    ids=["one line", "indented", "an item a line", "as jq prints"],
)
def test_a_json_document_is_read_as_its_items(batch, content):
    expected = batch(as_lines(ITEMS))
    assert batch(content) == expected


def test_a_broken_document_is_reported_once(batch, capsys):
    with pytest.raises(StillshapeError, match=r"JSON document rather than JSON Lines.*line 3 column 1"):
        batch('[\n "a",\n]\n')
    assert not capsys.readouterr().err and not batch.target.exists()


def test_chat_makes_each_prompt_a_message(batch):
    expected = texts(batch(as_lines([{"messages": HELLO}])))
    batch.target.unlink()
    assert texts(batch('"Hi"', as_chat=True)) == expected
    with pytest.raises(StillshapeError, match="another prompt, model or options"):
        batch()


def test_lines_take_the_servers_spellings_and_choices_stay_data(batch):
    ours = {"prompt": "a", "max_new_tokens": 5, "deterministic": False, "sampling_temperature": 0.8, "seed": 1}
    theirs = {"prompt": "a", "max_tokens": 5, "temperature": 0.8, "seed": 1}
    greedy = [theirs | {"temperature": 0}, {"prompt": "a", "max_completion_tokens": 5}]
    records = batch(as_lines([ours, theirs, *greedy, {"prompt": "a", "choices": ["b"], "choice": 0, "max_tokens": 5}]))
    first, second, third, fourth, chosen = texts(records)
    assert first == second != third == fourth == chosen
    assert records[-1]["choices"] == ["b"] and "temperature" not in records[1]


RELEASED = CHECKOUT / "tests" / "data" / "batch-0.1"
SAMPLED = {"temperature": 1, "top_k": 9, "seed": 0, "stop": ["y"], "sequence_length": 24}


@pytest.mark.parametrize(("name", "flags"), [("default", {}), ("sampled", SAMPLED)])
def test_an_output_of_the_last_release_resumes(batch, name, flags):
    flags = flags | {"model": RELEASED.parent / "fused-format-5" / "plain", "max_new_tokens": 4}
    shutil.copy(RELEASED / f"{name}.jsonl", batch.target)
    *stored, _ = (record["generation"] for record in batch.records())
    with pytest.raises(StillshapeError, match="1 of the lines failed"):  # the one that was cut is tried again
        batch((RELEASED / "in.jsonl").read_bytes(), **flags)
    shortened = (RELEASED / "in.jsonl").read_text().replace("500", "6")
    *kept, last = batch(shortened, **flags | {"sequence_length": 30})
    assert [record["generation"] for record in kept] == stored and len(last["generation"]["token_ids"]) == 6


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_an_output_of_the_last_release_resumes_though_its_source_now_converts_otherwise(
    batch, tiny, tmp_path, monkeypatch, precision
):
    """The stored folder stands for that release's conversion, under the name that it had in the cache."""
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    source = find_source(tiny("llama").folder)
    digest = hashlib.sha256(json.dumps([5, 4, [source.identity(), "fused", precision]]).encode()).hexdigest()[:20]
    shutil.copy(RELEASED / "default.jsonl", batch.target)
    *stored, _ = (record["generation"] for record in batch.records())
    lines, flags = (RELEASED / "in.jsonl").read_text().replace("500", "6"), {"max_new_tokens": 4}
    with pytest.raises(StillshapeError, match="another prompt, model"):
        batch(lines, precision=precision, **flags)
    entry = tmp_path / "cache" / "models" / f"{source.name}-{precision}-{digest}"
    shutil.copytree(RELEASED.parent / "fused-format-5" / "plain", entry)
    with pytest.raises(StillshapeError, match="another prompt, model"):
        batch(precision="float16", **flags)
    *kept, last = batch(precision=precision, **flags)
    assert [record["generation"] for record in kept] == stored and len(last["generation"]["token_ids"]) == 6


def test_an_answer_that_fills_the_sequence_fails_and_runs_again_with_more_room(batch):
    lines = as_lines([{"prompt": "a"}, {"prompt": "b" * 18}])
    with pytest.raises(StillshapeError, match="1 of the lines failed"):
        batch(lines, sequence_length=20)
    whole, cut = batch.records()
    assert "--sequence-length" in cut["error"] and len(cut["generation"]["token_ids"]) == 2
    again = batch(sequence_length=40)
    assert again[0] == whole and again[1]["generation"]["finish_reason"] == "length" and "error" not in again[1]


FOREIGN_ENDINGS = [b"notes", b'{"line": 3}', b'{"line": 3, "text": "mine"}', b'{"line": 3, "text": "mi', b'{"line": "a']


@pytest.mark.parametrize("ending", [*FOREIGN_ENDINGS, b"{"])
def test_a_foreign_line_with_no_newline_is_never_erased(batch, ending):
    batch(CLEAN)
    for content in [ending, batch.target.read_bytes() + ending][: 1 + (ending in FOREIGN_ENDINGS)]:
        batch.target.write_bytes(content)
        with pytest.raises(StillshapeError, match="not a batch's output"):
            batch()
        assert batch.target.read_bytes() == content


def test_a_whole_record_with_no_newline_is_kept(batch):
    first = batch(CLEAN)[0]
    batch.target.write_bytes(batch.target.read_bytes().splitlines()[0])
    assert batch()[0] == first and len(batch.records()) == 2


@pytest.mark.parametrize(
    "column", [{"temperature": 21.5}, {"temperature": 1}, {"stop": "a"}, {"seed": 4}, {"system": "a"}]
)
def test_a_column_never_becomes_an_option_by_itself(batch, column):
    expected, line = texts(batch('"b"')), {"city": "Rome", "prompt": "b", **column}
    batch.target.unlink()
    with pytest.raises(StillshapeError, match=f"line 2: '{next(iter(column))}' is ambiguous beside the column 'city'"):
        batch(as_lines(["b", line]), model="never opened")
    assert not batch.target.exists()
    for content, flags in (line, {"ambiguous": "data"}), (line | {"options": {}}, {}):
        (record,) = batch(as_lines([content]), **flags)
        assert texts([record]) == expected and record.items() >= line.items()
        batch.target.unlink()


def test_options_beside_columns(batch):
    options = {"temperature": 0.9, "seed": 1}
    expected = texts(batch(as_lines([{"prompt": "a", **options}, {"prompt": "a", "do_sample": True, **options}])))
    batch.target.unlink()
    lines = [{"id": 1, "prompt": "a", **options}, {"prompt": "a", "seed": 7, "options": options}]
    assert texts(batch(as_lines(lines), ambiguous="options")) == expected
    batch.target.unlink()
    quiz = {"prompt": "a", "options": {"A": "yes", "B": "no"}}
    bound, asked = batch(as_lines([{"prompt": "a", "options": {"choices": ["yes"]}}, quiz]))
    assert bound["generation"]["text"] == "yes" and asked["options"] == quiz["options"]


def test_a_field_that_looks_like_an_option_works_or_is_named(batch, capsys):
    with_system = [{"role": "system", "content": "Be brief"}, *HELLO]
    first, second = texts(batch(as_lines([{"messages": HELLO, "system": "Be brief"}, {"messages": with_system}])))
    assert first == second
    batch.target.unlink()
    refused = [{"max_length": 9}, {"system": "a"}, {"num_beams": 4}, {"temperature": 21.5}, {"tools": [{}]}]
    with pytest.raises(StillshapeError, match=f"{len(refused)} of the lines failed"):
        batch(as_lines({"prompt": "a", **fields} for fields in [*refused, {"n": 2, "regex": "a"}]))
    assert all(record["error"].startswith(*fields) for record, fields in zip(batch.records(), refused, strict=False))
    assert "n, regex in" in capsys.readouterr().err


@pytest.mark.parametrize("first", [b'{"prompt": "a"', b'["a"]', b"[1, 2", b"{"])
def test_a_damaged_first_line_does_not_make_the_file_a_document(batch, first):
    with pytest.raises(StillshapeError, match="1 of the lines failed"):
        batch(first + b'\n{"prompt": "b"}\n')
    assert "generation" in batch.records()[1]
