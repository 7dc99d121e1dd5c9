"""CSV, TSV and Parquet, as pandas and spreadsheets save them."""

import csv
import datetime
import json
import random
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli.batch import run_batch
from stillshape.pipelines.commands.batch_lines import BatchSettings, open_lines
from stillshape.pipelines.commands.tables import RowTemplate
from stillshape.pipelines.opening.loaded_model import LoadedModel
from tests.support.exports import run_stillshape
from tests.support.marks import full_except

PIECES = ["an old", ",", ";", "\t", "|", '"', "\n", " ", "é", "終", "{text}", "NA", "007", "=1"]
TEXTS = ["an old", 'a "b", c', "two\nlines", "{stop} <|endoftext|>"]
SAVINGS = [
    *({"sep": sep} for sep in ",;\t"),
    {"encoding": "utf-8-sig", "lineterminator": "\r\n", "sep": ";"},
    {"encoding": "utf-16", "sep": "\t", "lineterminator": "\r\n"},
    {"quoting": csv.QUOTE_ALL},
    {"index": True},
]


def texts_in(path, column="text"):
    with open_lines(path, RowTemplate.read(column, None)) as (lines, template):
        return [template.cells(json.loads(line.content))[0] for line in lines()]


def run(model, source, column=None, template=None, as_chat=False, **options):
    def load():
        return LoadedModel(model, num_threads=1, options={"max_new_tokens": 4} | options)

    run_batch(
        source,
        target := source.with_name("out.jsonl"),
        load,
        BatchSettings(as_chat, None, RowTemplate.read(column, template)),
    )
    return [json.loads(line) for line in target.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("saving", SAVINGS, ids=str)
@pytest.mark.parametrize("columns", [["text"], ["id", "text", "note"]])
def test_whatever_pandas_saves_is_read_back(tmp_path, saving, columns):
    for seed in range(40):
        chance = random.Random(seed)
        cells = {
            name: ["x" + "".join(chance.choices(PIECES, k=chance.randrange(4))) for _ in range(4)] for name in columns
        }
        pd.DataFrame(cells).to_csv(path := tmp_path / "rows.csv", **{"index": False} | saving)
        assert texts_in(path) == cells["text"], path.read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        'My export,\n\n,\nid, Text \n1, "a, b"\n,\n2, c\n',
        "sep=;\nid;text;;\n1;a, b;;\n2;c\n",
        'id,text\n1,"a, b"\n\ufeffid,text\n2,c,,\n',
        "text\na, b\nc",
        'text\r"a, b"\rc\r',
    ],
)
def test_a_table_as_people_leave_it_is_read_as_a_clean_one(tmp_path, content):
    (path := tmp_path / "rows.csv").write_bytes(content.encode())
    assert texts_in(path) == ["a, b", "c"]


def test_tabs_with_no_quoting_keep_their_quotes(tmp_path):
    (path := tmp_path / "rows.tsv").write_text('id\ttext\n1\t"Hi" he said\n2\t"open\n')
    assert texts_in(path) == ['"Hi" he said', '"open']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,text\n1,a\n2,b, c\n", "line 3 has 3 cells"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: .*quote"),
        (b'text\na\n"b\nc\n', "line 3: .*quote"),
        (b"id,text\n1,caf\xe9\n", "Save it as CSV UTF-8"),
        (b'"an old"\n"owl"\n', "no column 'text'. Its first row is 'an old'"),
        (b"id;body\n1;a\n", "Its first row is 'id', 'body'"),
        (b"text,text\na,b\n", "2 columns named 'text'"),
        (b"id,text\n", "holds no prompts"),
        (b"", "holds no table"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1", "truncated or damaged"),
    ],
)
def test_a_doubtful_table_is_refused_before_any_work(tmp_path, content, message):
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(StillshapeError, match=message):
        run("no model is needed", path, "text")
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_every_column_is_data_and_a_cell_stays_text(tiny, tmp_path, kind):
    frame = pd.DataFrame({"the text": TEXTS, "stop": "n", "temperature": 21.5, "error": "none", "prompt": "other"})
    source, folder = tmp_path / f"rows.{kind}", tiny("llama").folder
    frame.to_json(source, orient="records", lines=True) if kind == "jsonl" else getattr(frame, f"to_{kind}")(
        source, index=False
    )
    records = run(folder, source, template="<|endoftext|>{{{the text}}} {stop}:")
    with TextGenerationPipeline(folder, num_threads=1) as pipe:
        prompts = [f"<|endoftext|>{{{text}}} n:" for text in TEXTS]
        expected = pipe(prompts, max_new_tokens=4).generations
    assert [each["generation"]["token_ids"] for each in records[:3]] == [each.token_ids for each in expected[:3]]
    assert records[3]["generation"]["timings"]["prompt_tokens"] > expected[3].timings.prompt_tokens + 5
    assert [(each["the text"], each["input.error"], str(each["temperature"])) for each in records] == [
        (text, "none", "21.5") for text in TEXTS
    ]
    with pytest.raises(StillshapeError, match="another prompt, model or options"):
        run(folder, source, "the text")


def test_parquet_may_hold_conversations_and_any_type(tiny, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    frame = pd.DataFrame(
        {"talk": [chat, None], "day": datetime.date(2020, 1, 2), "raw": b"\xff", "score": float("nan")}
    )
    frame.to_parquet(source := tmp_path / "rows.parquet")
    with pytest.raises(StillshapeError, match="1 of the lines failed"):
        run(tiny("llama").folder, source, "talk")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["day"], first["raw"], first["score"], first["generation"]["message"]["role"]) == (
        "2020-01-02",
        "/w==",
        None,
        "assistant",
    )
    assert second["error"] == "There is no text under 'talk'."


def test_the_command_labels_a_table_from_a_pipe_and_resumes(tiny, tmp_path):
    flags = [
        "--template",
        "Review: {text}",
        "--chat",
        "--choices",
        "yes",
        "--choices",
        "no",
        "--output",
        tmp_path / "out",
    ]
    for rows, said in (2, "2 of 2 lines are answered"), (4, "resuming: 2 of 4"):
        table = pd.DataFrame({"text": TEXTS[:rows]}).to_csv()
        done = run_stillshape("generate", tiny("llama").folder, "--input", "/dev/stdin", *flags, input=table)
        assert done.returncode == 0 and said in done.stderr, done.stderr
    records = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [each["text"] for each in records] == TEXTS and {each["generation"]["text"] for each in records} <= {
        "yes",
        "no",
    }


def test_an_input_that_changes_under_a_run_spoils_no_answer(tiny, tmp_path, monkeypatch):
    (source := tmp_path / "rows.csv").write_text("text,pad\n" + "".join(f"row {n},{'x' * 9000}\n" for n in range(40)))
    prepare = LoadedModel.prepare

    def edited(*given, **named):
        with source.open("r+") as file:
            content = file.read().replace("row 30", "new 30")
            file.seek(0), file.write(content)
        return prepare(*given, **named)

    monkeypatch.setattr(LoadedModel, "prepare", edited)
    with pytest.raises(StillshapeError, match="changed while it was being run"):
        run(tiny("llama").folder, source)
    assert [each["text"] for each in run(tiny("llama").folder, source)][29:32] == ["row 29", "new 30", "row 31"]


@pytest.mark.parametrize("kind", full_except([], ["csv"], ["csv", "jsonl"]))
def test_memory_does_not_grow_with_the_rows(tiny, tmp_path, kind):
    peaks = []
    for count in 10, 600, 2400:
        frame = pd.DataFrame({"prompt": [f"row {n}" for n in range(count)], "pad": "x" * 2000})
        (tmp_path / str(count)).mkdir()
        source = tmp_path / str(count) / f"rows.{kind}"
        frame.to_csv(source) if kind == "csv" else frame.to_json(source, orient="records", lines=True)
        tracemalloc.start()
        run_batch(
            source,
            source.with_name("out"),
            lambda: LoadedModel(tiny("llama").folder, options={"max_new_tokens": 1}),
            BatchSettings(),
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1800 * 200


def test_the_pipeline_takes_any_column_and_a_list_of_conversations(tiny):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    with TextGenerationPipeline(tiny("llama").folder, num_threads=1, max_new_tokens=4) as pipe:
        for column in pd.Series(TEXTS, index=[3, 2, 1, 0]), pa.chunked_array([TEXTS]), pd.Series(TEXTS).to_numpy():
            assert pipe(column).sequences == pipe(TEXTS).sequences
        assert (
            pipe.chat(chats).sequences
            == pipe.chat(pd.Series(chats)).sequences
            == [pipe.chat(each).sequences[0] for each in chats]
        )
        with pytest.raises(StillshapeError, match=r"Prompt 0: .* not float"):
            pipe(pd.Series([float("nan"), "a"], dtype=object))
        with pytest.raises(StillshapeError, match="not DataFrame"):
            pipe(pd.DataFrame({"text": TEXTS}))
