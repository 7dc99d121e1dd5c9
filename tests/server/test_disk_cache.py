"""Prompts that outlast their server: the same bits, for the same callers, whatever has become of the files."""

import contextlib
import errno
import random
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import stillshape
from stillshape import prompt_store
from stillshape.pipelines.engines import native
from stillshape.pipelines.scheduling import disk_tier
from stillshape.prompt_store import prompts_folder, stored_files
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE, as_command, in_process
from tests.support.exports import run_stillshape
from tests.support.marks import slow_except
from tests.support.tiny import build_model, build_tokenizer, random_ids

FAMILIES = ["llama", "gemma2", "lfm2", "qwen3_5_text", "granitemoehybrid", "gemma4_text"]
PROMPT = random_ids(900)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    made = {}

    def folder(name="llama"):
        if name not in made:
            made[name] = tmp_path_factory.mktemp(name)
            build_model(name, max_position_embeddings=2048).save_pretrained(made[name] / "source")
            build_tokenizer().save_pretrained(made[name] / "source")
            stillshape.export(made[name] / "source", made[name] / "model")
        return made[name] / "model"

    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))


def started(folder, **changes):
    return in_process(folder, **{"precision": None, "cache_disk": 1 << 30} | changes)


def ask(api, prompt=PROMPT, **fields):
    """How many tokens were reused, and every bit of the answer."""
    given = {"prompt": prompt, "logprobs": 3} if isinstance(prompt[0], int) else {"messages": prompt, "logprobs": True}
    answer = api.call(COMPLETIONS if "prompt" in given else CHAT, {"max_tokens": 8, "temperature": 0} | given | fields)
    assert answer.status == 200, answer.text
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"], answer.json["choices"]


def once(folder, *asked, settings=None, **fields):
    with started(folder, **settings or {}) as api:
        return ask(api, *asked, **fields)


def files():
    return stored_files(prompts_folder())


@pytest.mark.parametrize("name", slow_except(["llama", "gemma2", "qwen3_5_text"], FAMILIES))
def test_after_a_restart_a_prompt_its_next_turn_and_a_branch_resume_to_the_same_bits(long, name):
    prompts = [PROMPT, PROMPT[:-9] + random_ids(300, 1), PROMPT[:600] + random_ids(99, 2), PROMPT[:600] + [7] * 80]
    with started(long(name), cache_disk=None) as api:
        expected = [ask(api, prompt, cache_prompt=False)[1] for prompt in prompts]
    assert not prompts_folder().exists() and once(long(name)) == (0, expected[0])
    cached, answers = zip(*(once(long(name), prompt) for prompt in prompts), strict=True)
    assert list(answers) == expected
    assert cached == ((896, 832, 576, 576) if name == "llama" else (832, 832, 0, 576))


@pytest.mark.parametrize("name", slow_except(["gemma2"], FAMILIES))
def test_many_at_once_through_a_small_memory_get_the_same_bits(long, name, monkeypatch):
    monkeypatch.setattr(disk_tier, "_READ_AT_ONCE", 1)
    chance = random.Random(0)
    openings = [random_ids(1100, seed) for seed in range(4)]
    prompts = [chance.choice(openings)[: chance.choice([100, 700, 1100])] + random_ids(20, n % 3) for n in range(24)]
    with started(long(name), cache_disk=None) as api:
        expected = [ask(api, prompt, cache_prompt=False)[1] for prompt in prompts]
    for _ in range(2):
        with started(long(name), sequence_length=1200, slots=2) as api, ThreadPoolExecutor(4) as pool:
            cached, answers = zip(*pool.map(lambda prompt: ask(api, prompt), prompts), strict=True)
        assert list(answers) == expected
    assert all(count >= 448 for count, prompt in zip(cached, prompts, strict=True) if len(prompt) > 512)


def test_an_entry_is_only_for_its_own_model_kernels_release_key_and_salt(long, monkeypatch):
    keys = {"key": "sesame"}
    once(long(), settings=keys, cache_salt="a")
    assert once(long(), settings=keys, cache_salt="a")[0]
    assert not any(once(long(), settings=keys, cache_salt=salt)[0] for salt in ("b", None))
    assert not any(once(long(), settings=other, cache_salt="a")[0] for other in ({"key": "barley"}, {}))
    assert not once(long("qwen2"), settings=keys, cache_salt="a")[0]
    for change in lambda p: p.setattr(stillshape, "__version__", "9"), lambda p: p.setenv("STILLSHAPE_ISA", "portable"):
        with monkeypatch.context() as patch:
            change(patch)
            assert not once(long(), settings=keys, cache_salt="a")[0] or native.usable_kernels() == ["portable"]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_another_user_gets_no_more_than_the_system_prompt(long, name):
    chat = [{"role": "system", "content": "x" * 600}, {"role": "user", "content": "y" * 600}]
    once(long(name), chat, user="ann")
    assert 512 <= once(long(name), chat, user="bob")[0] < 630 and once(long(name), chat, user="ann")[0] > 1100


DAMAGES = {
    "cut": lambda data, other, chance: data[: chance.randrange(len(data))],
    "longer": lambda data, other, chance: data + b"\0",
    "a bit": lambda data, other, chance: (
        data[: (at := chance.randrange(len(data)))] + bytes([data[at] ^ 4]) + data[at + 1 :]
    ),
    "another's": lambda data, other, chance: other,
}


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_dropped_and_made_again(long, name, damage):
    _, expected = once(long(name))
    whole, chance = once(long(name))[0], random.Random(damage)
    by_place = sorted(files(), key=lambda path: -files()[path].st_mtime)
    for path in by_place[chance.randrange(10)], max(by_place, key=lambda path: path.stat().st_size):
        path.write_bytes(DAMAGES[damage](path.read_bytes(), by_place[10].read_bytes(), chance))
        cached, answer = once(long(name))
        assert answer == expected and cached < whole and once(long(name)) == (whole, expected)


def test_files_are_private_bounded_dropped_from_the_oldest_end_and_cleared(long):
    once(long())
    limit = sum(status.st_size for status in files().values()) * 3 // 2
    (foreign := prompts_folder() / "notes.txt").write_text("mine")
    with started(long(), cache_disk=limit) as api:
        ask(api, random_ids(900, 1))
    assert sum(status.st_size for status in files().values()) <= limit
    assert {stat.S_IMODE(status.st_mode) for status in files().values()} == {0o600}
    assert stat.S_IMODE(prompts_folder().stat().st_mode) == 0o700
    assert once(long(), random_ids(900, 1))[0] == 896 and 256 <= once(long())[0] <= 448
    assert "prompts" in run_stillshape("cache").stdout and run_stillshape("cache", "clear").returncode == 0
    assert [*prompts_folder().iterdir()] == [foreign]


@pytest.mark.parametrize("fault", ["nearly full", "full"])
def test_a_full_disk_loses_nothing_else(long, monkeypatch, capsys, fault):
    def fail(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, expected = once(long())
    kept = files().keys()
    with monkeypatch.context() as patch:
        if fault == "full":
            patch.setattr(prompt_store.os, "replace", fail)
        else:
            patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
        once(long(), random_ids(900, 1))
    assert capsys.readouterr().err.count("not being kept") == 1
    assert files().keys() == kept and once(long()) == (896, expected)


def test_a_disk_that_hangs_holds_up_no_step_and_takes_little_memory(long, monkeypatch):
    may_go_on, waiting = threading.Event(), []
    monkeypatch.setattr(prompt_store, "_MOST_WAITING_BYTES", 1)
    monkeypatch.setattr(
        prompt_store.PromptStore, "_write", lambda *given: (waiting.append(1), may_go_on.wait(PATIENCE))
    )
    with started(long()) as api:
        try:
            assert ask(api)[0] == ask(api, random_ids(900, 1))[0] == 0
        finally:
            may_go_on.set()
    assert len(waiting) == 1


@pytest.mark.full
def test_thirty_kills_during_writes_leave_no_wrong_answer(long, tmp_path):
    chance, prompts, cut_short = random.Random(0), [random_ids(1900, seed) for seed in range(30)], 0
    for prompt in prompts:
        with as_command(tmp_path / "log", long("lfm2"), "--cache-disk", "1GB") as api:
            before = len(files())
            with contextlib.closing(api.open(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})):
                wanted, deadline = before + chance.randint(1, 25), time.monotonic() + PATIENCE
                while len(files()) < wanted and time.monotonic() < deadline:
                    pass
                api.process.kill()
            cut_short += len(files()) < before + 30
    with started(long("lfm2"), cache_disk=None) as api:
        expected = [ask(api, prompt)[1] for prompt in prompts]
    for least in 0, 1600:
        with started(long("lfm2")) as api:
            cached, answers = zip(*(ask(api, prompt) for prompt in prompts), strict=True)
        assert list(answers) == expected and min(cached) >= least
    assert cut_short >= 10
