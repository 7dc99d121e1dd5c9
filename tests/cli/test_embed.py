"""`stillshape embed`: tables in, vectors out, and resuming."""

import datetime
import json
import random
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stillshape import EmbeddingPipeline, StillshapeError
from stillshape.cli.batch import run_embedding
from stillshape.pipelines.commands.batch_vectors import EmbeddingSettings
from stillshape.pipelines.commands.tables import RowTemplate
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder
from tests.cli.test_tables import SAVINGS
from tests.support.encoders import POSITIONS, random_texts, save_encoder
from tests.support.exports import run_stillshape

TEXTS = ['a "b", c', "two\nlines", *random_texts([9] * 148)]
OUTPUTS = pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def pipe(model):
    return EmbeddingPipeline(model, num_threads=1)


@pytest.fixture
def run(model):
    """Returns how many texts it ran. It is interrupted once it has run `most`."""

    def run(source, target, template=None, most=10**9, length=None, **settings):
        counts = []

        def load():
            loaded = LoadedEncoder(model, "embed", length, num_threads=1)

            def complete(request, whole=loaded.complete):
                if sum(counts) >= most:
                    raise KeyboardInterrupt
                counts.append(len(request.texts))
                return whole(request)

            loaded.complete = complete
            return loaded

        run_embedding(source, target, load, EmbeddingSettings(RowTemplate.read(None, template), **settings))
        return sum(counts)

    return run


def save(folder, texts=TEXTS):
    pd.DataFrame({"text": texts}).to_csv(folder / "in.csv", index=False)
    return folder / "in.csv"


def rows_of(path):
    return (
        pq.read_table(path).to_pylist()
        if path.suffix == ".parquet"
        else [*map(json.loads, path.read_text().splitlines())]
    )


def vectors_of(path):
    return np.array([row["embedding"] for row in rows_of(path)], np.float32)


def test_the_command_keeps_a_parquet_files_columns(model, pipe, tmp_path):
    columns = {
        "day": [datetime.date(2020, 1, day) for day in (1, 2)],
        "Body": TEXTS[:2],
        "line": pa.array([7, None], pa.int8()),
    }
    pq.write_table(source := pa.table(columns), tmp_path / "in.parquet")
    flags = "--input", "in.parquet", "--output", "out.parquet", "--column", "body", "--dimensions", "8"
    assert (done := run_stillshape("embed", model, *flags, cwd=tmp_path)).returncode == 0, done.stderr
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.select(["day", "Body", "input.line"]).rename_columns(source.column_names).equals(source)
    assert np.array_equal(
        np.stack(pd.read_parquet(tmp_path / "out.parquet")["embedding"]), pipe(TEXTS[:2], dimensions=8)
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.parquet", "out.parquet"]
    assert np.array_equal(np.float32(json.loads(run_stillshape("embed", model, "an owl").stdout)), pipe("an owl"))


@pytest.mark.parametrize("saving", SAVINGS, ids=str)
def test_a_table_however_it_was_saved(run, pipe, tmp_path, saving):
    pd.DataFrame({"title": list("xyz"), "text": TEXTS[:3]}).to_csv(tmp_path / "in.csv", **{"index": False} | saving)
    run(tmp_path / "in.csv", target := tmp_path / "out.parquet", "{title}. {text}")
    assert np.array_equal(
        vectors_of(target), pipe([f"{title}. {text}" for title, text in zip("xyz", TEXTS, strict=False)])
    )


@OUTPUTS
def test_a_run_that_was_cut_anywhere_resumes(run, pipe, tmp_path, name):
    source, target = save(tmp_path), tmp_path / name
    progress = target if name.endswith("jsonl") else tmp_path / f"{name}.partial"
    with pytest.raises(KeyboardInterrupt):
        run(source, target, most=100)
    whole = progress.read_bytes()
    for cut in [len(whole), 12, *random.Random(0).sample(range(len(whole)), 3)]:
        target.unlink(missing_ok=True)
        progress.write_bytes(whole[:cut])
        assert run(source, target) == len(TEXTS) - whole[:cut].count(b"}")
        assert np.array_equal(vectors_of(target), pipe(TEXTS))
    assert run(save(tmp_path, texts := ["new", *reversed(TEXTS)]), target) == 1
    assert np.array_equal(vectors_of(target), pipe(texts))


@OUTPUTS
def test_a_row_that_fails_spoils_no_other(run, pipe, tmp_path, name, capsys):
    texts, source, target = ["a", *random_texts([POSITIONS]), "b"], tmp_path / "in.jsonl", tmp_path / name
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    with pytest.raises(StillshapeError, match="1 of the lines failed"):
        run(source, target)
    assert "line 2: The text has 302 tokens" in capsys.readouterr().err
    assert [bool(row.get("embedding")) for row in rows_of(target)] == [True, False, True]
    for length in 20, POSITIONS:  # a row that was cut to another length is run again
        assert run(source, target, length=length, truncate=True) == 1
        assert [row.get("truncated_at") for row in rows_of(target)] == [None, length, None]
    assert np.array_equal(vectors_of(target), pipe(texts, truncate=True))


@OUTPUTS
def test_nothing_else_is_overwritten(run, tmp_path, name):
    source, target = save(tmp_path, TEXTS[:3]), tmp_path / name
    run(source, target)
    attempts = [lambda: run(source, target, dimensions=8), lambda: run(save(tmp_path, TEXTS[1:4]), target)]
    for attempt, content in [*((each, None) for each in attempts), (attempts[0], "notes"), (attempts[0], "table")]:
        if content == "notes":
            target.write_text("my notes\n")
        elif content:
            pq.write_table(pa.table({"embedding": [[1.0]]}), target)
        before = target.read_bytes()
        with pytest.raises(StillshapeError, match=f"{name} (answers line|exists)"):
            attempt()
        assert target.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_refusals_come_before_any_work(run, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a", "id": 1}\n{"text": "b", "id": "two"}\n')
    for name, message in (
        ("out.parquet", "one type each"),
        ("out.csv", "Parquet or as JSON Lines"),
        ("in.jsonl", "same file"),
    ):
        with pytest.raises(StillshapeError, match=message):
            run(source, tmp_path / name, most=0)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_memory_is_flat(run, tmp_path):
    peaks = []
    for count in 1500, 1500, 15_000:
        source = save(tmp_path, random_texts([6] * count))
        tracemalloc.start()
        run(source, tmp_path / f"{len(peaks)}.parquet")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 100 * 13_500  # a vector alone is 256 bytes
