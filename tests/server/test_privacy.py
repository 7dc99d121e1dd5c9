"""What one caller can learn of another through the cache, and which pages and hosts may call at all."""

import os
import random

import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.server import running
from stillshape.server.gate import Access
from stillshape.server.keys import read_keys
from tests.server.harness import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, in_process
from tests.support.scripted import AGENT_TEMPLATE, chat_checkpoint, saying, tool
from tests.support.tiny import CHAT_TEMPLATE

SYSTEM = {"role": "system", "content": "You are the assistant of a bank. " * 3}
TEMPLATES = {"control tokens": AGENT_TEMPLATE, "plain text": CHAT_TEMPLATE.replace("] ", "]")}


@pytest.fixture(scope="module", params=TEMPLATES)
def bank(request, tmp_path_factory):
    with in_process(chat_checkpoint(tmp_path_factory.mktemp("bank"), TEMPLATES[request.param])) as endpoint:
        yield endpoint


def cached(api, path, given, **fields):
    body = {COMPLETIONS: {"prompt": given}, RESPONSES: {"input": given}}.get(path, {"messages": given})
    answer = api.call(path, body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 1} | fields)
    assert answer.status == 200, answer.text
    usage = answer.json["usage"]
    if path == MESSAGES:
        return usage["cache_read_input_tokens"]
    return usage["input_tokens_details" if path == RESPONSES else "prompt_tokens_details"]["cached_tokens"]


def asking(*texts):
    return [SYSTEM, *({"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts))]


def tokens_of(api, messages):
    return api.model.tokenizer.encode_chat(messages)


def common(api, first, second):
    return len(os.path.commonprefix([tokens_of(api, first), tokens_of(api, second)]))  # noqa: RUF071


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COMPLETIONS])
@pytest.mark.parametrize("continued", [False, True])
def test_a_guess_that_is_partly_right_looks_like_one_that_is_wrong(bank, path, continued):
    """The guesser may also end its own message or prompt at the guess, or spell out the template's text."""
    opening = [f"Hello {path} {continued}", "Yes?"]
    secret = asking(*opening, "Hi", "Your PIN is 48291736.")
    cached(bank, CHAT, [*secret, *HELLO])
    whole_messages = common(bank, secret, asking(*opening, "Hi", "x"))
    for length in range(1, 8):
        guess = asking(*opening, "Hi", f"Your PIN is {'48291736'[:length]}" + ("" if continued else "x"))
        matched = common(bank, secret, guess)
        if path == COMPLETIONS:
            count = cached(bank, path, tokens_of(bank, guess)[: matched + (not continued)])
        else:
            fields = {"continue_final_message": True} if continued and path == CHAT else {}
            count = cached(bank, path, guess, **fields)
        # Its own earlier prompts are whole too, and show it nothing.
        own = {matched - 1} if continued and length > 1 else set()
        assert count in {whole_messages, matched // 64 * 64, *own} and count >= whole_messages


@pytest.mark.parametrize("seed", range(3))
def test_plain_prompts_resume_only_after_a_whole_prompt_or_a_multiple_of_64(api, seed):
    chance = random.Random(seed)
    secret = [seed, *chance.choices(range(256), k=199)]
    cached(api, COMPLETIONS, secret)
    for length in chance.sample(range(1, 200), 12):
        assert cached(api, COMPLETIONS, [*secret[:length], 270, *chance.choices(range(256), k=3)]) == length // 64 * 64
    assert cached(api, COMPLETIONS, secret) == 199 and cached(api, COMPLETIONS, [*secret, 1, 2]) == 200


def test_a_next_turn_and_a_shared_system_prompt_are_reused(bank):
    first = asking("A question of some length")
    with saying(bank.model.tokenizer, "An answer"):
        usage = bank.call(CHAT, {"messages": first}).json["usage"]
    assert cached(bank, CHAT, asking(first[1]["content"], "An answer", "More")) == usage["total_tokens"] - 1
    assert cached(bank, CHAT, asking("Zebras?")) == common(bank, first, asking("Zebras?"))


def test_a_template_that_drops_the_end_of_its_own_prompt_still_reuses_the_last_message(tmp_path):
    with in_process(chat_checkpoint(tmp_path, AGENT_TEMPLATE + "{{ '<think>' if add_generation_prompt }}")) as api:
        cached(api, CHAT, first := asking("Go"))
        opening = api.model.tokenizer.encode("<|turn|>assistant:<think>")
        assert cached(api, CHAT, asking("Go", "Gone", "Again")) == len(tokens_of(api, first)) - len(opening)


@pytest.mark.parametrize(
    ("path", "naming"),
    [
        (CHAT, lambda name: {"user": name}),
        (CHAT, lambda name: {"safety_identifier": name, "user": "the same"}),
        (RESPONSES, lambda name: {"safety_identifier": name}),
        (MESSAGES, lambda name: {"metadata": {"user_id": name}}),
        (CHAT, lambda name: {"user": name, "cache_salt": "the same"}),
    ],
)
def test_callers_who_differ_share_only_the_system_prompt(bank, path, naming):
    chat = asking(f"{naming('')} {path} is a long secret. " * 4, "Yes", "And more")
    cached(bank, path, chat, **naming("Ann"))
    assert cached(bank, path, chat, **naming("Bob")) == common(bank, chat, asking("x"))
    assert cached(bank, path, chat, **naming("Ann")) == len(tokens_of(bank, chat)) - 1


def test_tools_are_shared_between_callers_and_their_own_variables_and_names_are_not(tmp_path):
    template = "{{ documents or '' }}" + AGENT_TEMPLATE.replace(
        "{{ message.role }}", "{{ message.name or message.role }}"
    )
    with in_process(chat_checkpoint(tmp_path, template)) as api:

        def second(chat, **fields):
            return [cached(api, CHAT, chat, user=f"{name}{chat}{fields}", **fields) for name in ("Ann", "Bob")][1]

        assert second(HELLO, chat_template_kwargs={"documents": ["secret " * 30]}) == 0
        assert second([HELLO[0] | {"name": "secret " * 30}]) == 0
        tools = {"tools": [tool("f")]}
        tokens = api.call("/tokenize", {"messages": HELLO, **tools}).json["tokens"]
        assert api.model.tokenizer.decode(tokens[second(HELLO, **tools) :]).startswith("Hello there")


def test_a_salt_one_request_and_python_share_freely(api, tiny):
    shared = [280] * 50
    assert [cached(api, COMPLETIONS, [*shared, last], cache_salt="s") for last in (1, 2)] == [0, 50]
    assert cached(api, COMPLETIONS, [[*shared, 1], [*shared, 2]]) == 50
    pipe = TextGenerationPipeline(tiny("llama").folder, max_new_tokens=1)
    assert [pipe([*shared, last]).generations[0].timings.cached_tokens for last in (1, 2)] == [0, 50]


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_state_checkpoint_is_never_placed_where_a_guess_goes_wrong(serve, tiny, name):
    api, secret = serve(tiny(name).folder), random.Random(0).choices(range(256), k=200)
    cached(api, COMPLETIONS, secret)
    counts = [cached(api, COMPLETIONS, [*secret[:110], *[ending] * 40]) for ending in (270, 271, 272)]
    assert set(counts) <= {0, 64} and counts[-1] == 64


ROUTES = [("/v1/models", None), ("/", None), ("/metrics", None), (CHAT, {"messages": HELLO, "max_tokens": 1})]


def statuses(api, **headers):
    headers |= {"Authorization": f"Bearer {api.key}"} if api.key else {}
    return {api.call(path, body, headers | {"Content-Type": "text/plain"}).status for path, body in ROUTES}


@pytest.mark.parametrize("access", [{}, {"key": "sesame"}, {"allows_anyone": True}])
def test_only_our_own_pages_and_those_in_cors_may_call(serve, access):
    api = serve(origins=["http://app.test"], **access)
    for origin in api.url, "http://app.test":
        assert statuses(api, Origin=origin) == {200}
    steps = len(api.steps.seen)
    for origin in "http://other.test", "null", "", "http://127.0.0.1:1", f"{api.url}.other.test", "https://app.test":
        assert statuses(api, Origin=origin) == {403}
    assert len(api.steps.seen) == steps
    assert "--cors" in api.call(CHAT, {}, {"Origin": "null"}).json["error"]["message"]


def test_with_no_key_only_a_loopback_host_is_served(api, serve):
    for host in "localhost", "LOCALHOST:80", "app.localhost:8000", "127.0.0.1", "127.8.0.1:1", "[::1]:8000":
        assert statuses(api, Host=host) == {200}
    others = (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.other.test:80",
        "notlocalhost",
        "192.0.2.1",
        "[",
        "0.0.0.0",
    )
    for host in others:
        assert statuses(api, Host=host) == statuses(api, Host=host, Origin=f"http://{host}") == {403}
    for lifted in serve(key="sesame"), serve(allows_anyone=True):
        assert statuses(lifted, Host="other.test", Origin="https://other.test") == {200}


def test_with_no_key_it_listens_on_loopback_only():
    for host in "0.0.0.0", "0", "::", "192.0.2.1":
        with pytest.raises(StillshapeError, match=r"--api-key.*--allow-anyone"):
            running.bind(host, 0, Access())
    for access in Access(read_keys(["sesame"])), Access(allows_anyone=True):
        running.bind("0.0.0.0", 0, access).close()  # bound, and never listening
