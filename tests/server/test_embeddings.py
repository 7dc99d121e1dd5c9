"""Embedding and reranking through the server, as the official clients do it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from stillshape import EmbeddingPipeline, RerankPipeline
from stillshape.server import limits
from tests.server.harness import CHAT, COMPLETIONS, HELLO, PATIENCE, finish, in_process, wait_until
from tests.support.encoders import POSITIONS, random_texts, save_encoder

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS, LONG = random_texts([3, 40, 17, 140]), random_texts([POSITIONS])[0]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny):
    made = {name: save_encoder(tmp_path_factory.mktemp(name), reranks=name == "rank") for name in ("embed", "rank")}
    return made | {"chat": tiny("llama").folder}


@pytest.fixture(scope="module")
def arguments(folders):
    return [f"{name}={folder}" for name, folder in folders.items()]


@pytest.fixture(scope="module")
def api(arguments):
    with in_process(arguments) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def embed(folders):
    return EmbeddingPipeline(folders["embed"], precision="float32", num_threads=1)


class HeldSteps:
    """Notes the steps of several models in one list. The first waits until `go` is set."""

    def __init__(self, api, *names):
        self.seen, self.go = [], threading.Event()
        for name in names:
            api.call("/api/show", {"model": name})
            engine = api.service.models.find(name).loaded.loop.engines[0]
            method = "step" if name == "chat" else "encode"
            setattr(engine, method, self._noting(name, getattr(engine, method)))

    def _noting(self, name, run):
        def noted(texts):
            self.seen.append((name, list(texts)))
            assert self.go.wait(PATIENCE)
            return run(texts)

        return noted


def test_the_openai_client(api, embed):
    for encoding in openai.omit, "float":  # left to itself, the client asks for base64
        reply = api.client.embeddings.create(model="embed", input=TEXTS, encoding_format=encoding, user="me")
        assert np.array_equal(np.float32([each.embedding for each in reply.data]), embed(TEXTS))
        assert [each.index for each in reply.data] == [0, 1, 2, 3] and reply.usage.prompt_tokens == 208
    (short,) = api.client.embeddings.create(model="embed", input=TEXTS[0], dimensions=5).data
    assert np.array_equal(np.float32(short.embedding), embed(TEXTS[0], dimensions=5))
    assert api.metric("prompt_tokens_total", model="embed") >= 421


def test_langchain(api, embed):
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(
        model="embed", base_url=f"{api.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    assert np.array_equal(np.float32(client.embed_documents(TEXTS)), embed(TEXTS))
    assert np.array_equal(np.float32(client.embed_query("an owl")), embed("an owl"))


def test_the_ollama_client(api, embed):
    client, expected = ollama.Client(api.url), embed([*TEXTS, LONG], truncate=True)
    reply = client.embed("embed:latest", [*TEXTS, LONG], truncate=True, keep_alive="5m")
    np.testing.assert_allclose(reply.embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)
    assert np.array_equal(np.float32(client.embeddings("embed", TEXTS[0]).embedding), expected[0])
    assert client.show("embed").capabilities == ["embedding"] and client.embed("embed").embeddings == []
    with pytest.raises(ollama.ResponseError, match=r"Text 0 has 302 tokens.*truncate"):
        client.embed("embed", LONG)


def test_rerank(api, folders):
    scores = RerankPipeline(folders["rank"], precision="float32")("an owl", TEXTS)
    order, body = np.argsort(-scores).tolist(), {"model": "rank", "query": "an owl"}
    results = api.call(RERANK, body | {"documents": TEXTS}).json["results"]
    assert results == [
        {"index": at, "relevance_score": float(scores[at]), "document": {"text": TEXTS[at]}} for at in order
    ]
    body |= {"documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": False}
    assert api.call("/v2/rerank", body).json["results"] == [
        {"index": at, "relevance_score": float(scores[at])} for at in order[:2]
    ]
    assert api.call(RERANK, body | {"documents": []}).json["results"] == []


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        (EMBEDDINGS, {"input": [5, 6]}, "input", "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [[5, 6]]}, "input", "token ids"),
        (EMBEDDINGS, {"input": ["a", [5]]}, "input[1]", "string"),
        (EMBEDDINGS, {"input": []}, "input", "at least 1"),
        (EMBEDDINGS, {"input": ["a"] * (limits.TEXTS + 1)}, "input", f"at most {limits.TEXTS}"),
        (EMBEDDINGS, {"input": ["a", LONG]}, "input", "Text 1 has 302 tokens"),
        (EMBEDDINGS, {"input": "a", "dimensions": 99}, "dimensions", "have 64"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "x"}, "prompt_name", "no prompt"),
        (EMBEDDINGS, {"input": "a", "model": "chat"}, "model", "/v1/chat/completions"),
        (EMBEDDINGS, {"input": "a", "model": "rank"}, "model", "/v1/rerank"),
        (CHAT, {"messages": HELLO, "model": "embed"}, "model", "/v1/embeddings"),
        (RERANK, {"model": "rank", "query": "a", "documents": ["b", LONG]}, "documents", "Document 1"),
        (RERANK, {"model": "rank", "query": "a", "documents": [{"image": "x"}]}, "documents[0].text", "required"),
        (
            RERANK,
            {"model": "rank", "query": "a", "documents": ["b"], "max_tokens_per_doc": 9},
            "max_tokens_per_doc",
            "truncate",
        ),
    ],
)
def test_refusals(api, path, body, param, message):
    answer = api.call(path, body)
    assert (
        answer.status == 400 and answer.json["error"]["param"] == param and message in answer.json["error"]["message"]
    )


def test_requests_share_steps_and_a_flood_holds_up_no_other_key(arguments, embed):
    with in_process(arguments, "flood", other_keys=["other"]) as api:
        steps = HeldSteps(api, "embed")
        flood = [api.open(EMBEDDINGS, {"input": [LONG[:350]] * 3}) for _ in range(12)]
        wait_until(lambda: api.metric("queued_sequences") == 12)
        short = [api.open(EMBEDDINGS, {"input": text}, {"x-api-key": "other"}) for text in TEXTS[:3]]
        wait_until(lambda: api.metric("queued_sequences") == 15)
        steps.go.set()
        found = [finish(each).json["data"][0]["embedding"] for each in short]
        assert np.array_equal(np.float32(found), embed(TEXTS[:3])) and {finish(each).status for each in flood} == {200}
        lengths = [[len(text.token_ids) for text in texts] for _, texts in steps.seen]
        assert {5, 42, 19} <= {length for step in lengths[:6] for length in step} and len(lengths) > 30
        assert any(len(step) > 1 for step in lengths)


def test_a_short_embedding_returns_within_three_steps_of_a_long_generation(arguments):
    with in_process(arguments) as api, ThreadPoolExecutor() as pool:
        steps = HeldSteps(api, "chat", "embed")
        body = {"model": "chat", "prompt": "an old", "max_tokens": 100, "ignore_eos": True}
        generating = pool.submit(api.call, COMPLETIONS, body)
        wait_until(lambda: steps.seen)
        embedding = pool.submit(api.call, EMBEDDINGS, {"input": "an owl"})
        wait_until(lambda: api.metric("queued_sequences", model="embed"))
        steps.go.set()
        assert embedding.result().status == generating.result().status == 200
        names = [name for name, _ in steps.seen]
        assert names.index("embed") <= 2 and names.count("embed") == 1 and len(names) > 20


def test_a_client_that_leaves_stops_its_texts(arguments):
    with in_process(arguments) as api:
        steps = HeldSteps(api, "embed")
        connection = api.open(EMBEDDINGS, {"input": [TEXTS[3]] * 200})
        wait_until(lambda: steps.seen)
        connection.close()
        wait_until(lambda: api.metric("requests_total", status="499"))
        steps.go.set()
        assert api.call(EMBEDDINGS, {"input": "a"}).status == 200 and len(steps.seen) == 2
