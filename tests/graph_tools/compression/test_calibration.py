"""Calibration files as people save them, and the windows cut from them."""

import json
import re

import pytest
from tokenizers import processors

from stillshape import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.calibration import cut_windows, read_corpus
from tests.support.tiny import END_TOKEN, END_TOKEN_ID, build_tokenizer

DOCUMENTS = ["Où est\nla gare ?", "one\u2028line 🦉"]
JOINED = "\n\n".join(DOCUMENTS)
LINES = "".join(json.dumps({"id": "x", "text": text, "url": "u"}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: (text + "\n \n").encode(),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(tmp_path / name)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("name", "text"), [("a.txt", JOINED + "\n"), ("a.jsonl", LINES), ("lines.txt", LINES)])
def test_every_way_of_saving_gives_the_same_text(tmp_path, save, name, text):
    assert read(tmp_path, name, save(text)) == JOINED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('\n{"text": "a"}\n\n\ufeff{"text": "b"}', "a\n\nb"),
        ('"a"\n"b"', "a\n\nb"),
        ('[\n {"text": "a"},\n {"text": "b"}\n]', "a\n\nb"),
        ('{"prompt": "a", "completion": "b", "score": 3}', "a\nb"),
        ('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}', "a\nb"),
        ('{"text": "a\\ud83d"}', "a?"),
    ],
)
def test_records_of_every_usual_shape(tmp_path, content, expected):
    assert read(tmp_path, "a.jsonl", content) == expected


@pytest.mark.parametrize("text", ["1\n2\n3", '"Hello"\n"Goodbye"', '{"a": 1}\nis an object'])
def test_plain_text_that_resembles_json_is_kept(tmp_path, text):
    assert read(tmp_path, "a.txt", text) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "no text"),
        ("a.jsonl", '{"input_ids": [1, 2]}', '"text" field'),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(StillshapeError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("count", [60, 700, 60_000])
def test_windows_cover_the_text_and_hold_some_out(tiny, count):
    folder = tiny("llama").folder
    text = "".join(f"<{number:05}>" for number in range(count))
    fitted, held_out = cut_windows(text, folder, Checkpoint(folder).architecture)
    seen, unseen = (set(build_tokenizer().batch_decode(windows.tolist())) for windows in (fitted, held_out))
    assert unseen and len(seen) == len(fitted) and not seen & unseen
    assert fitted.size < 9_000
    numbers = [int(re.search(r"<(\d{5})", window)[1]) for window in seen]
    assert min(numbers) < count / 4 and max(numbers) > count / 2


def test_every_window_opens_as_the_tokenizer_opens_a_text(tiny, tmp_path, corpus):
    tokenizer = build_tokenizer().backend_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{END_TOKEN} $A", special_tokens=[(END_TOKEN, END_TOKEN_ID)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for windows in cut_windows(corpus.read_text(), tmp_path, Checkpoint(tiny("llama").folder).architecture):
        assert (windows[:, 0] == END_TOKEN_ID).all() and END_TOKEN_ID not in windows[:, 1:]
