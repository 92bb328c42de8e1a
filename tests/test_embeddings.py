"""Embedding models and rerankers, which are BERTs with random weights here."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import httpx2
import ollama
import openai
import pytest

from support import models
from support.command import eventually, serving, tightfit
from support.talk import warnings
from tightfit.model.model import load_model

pytestmark = pytest.mark.usefixtures("fresh_home")
TEXTS = ["the cat", "a dog sat", "b" * 90, *(f"text {number}" for number in range(30))]
RANKING = {"query": "cat", "documents": ["a cat", "dog", {"text": "bird"}], "top_n": 2}
BARE_ENGINE = """
import json, os, sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path, params.embedding, params.n_parallel = sys.argv[1], True, 1
request = json.loads(sys.argv[2])
if "query" in request:
    params.pooling_type = 4
server = xllamacpp.Server(params)
handle = server.handle_rerank if "query" in request else server.handle_embeddings
print(json.dumps(handle(request)), flush=True)
os._exit(0)
"""


def bare(model, request):
    command = [sys.executable, "-c", BARE_ENGINE, model, json.dumps(request)]
    return json.loads(subprocess.run(command, capture_output=True).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def server(dense, embedder, reranker):
    flags = ("--context", "1k", "-ctk", "q8_0", "--no-conversations", "--idle-unload", "1s")
    with serving(dense, embedder, reranker, *flags) as up:
        yield up


def test_the_vectors_are_the_bare_engines(server, embedder):
    expected = bare(embedder, {"input": TEXTS})
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for form in ({}, {"encoding_format": "float"}):  # the client's default is base64
        answer = client.embeddings.create(model="any", input=TEXTS, **form)
        assert [each.embedding for each in answer.data] == [
            e["embedding"] for e in expected["data"]
        ]
        assert answer.usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    tokens = server.http.post(
        "/tokenize", json={"model": "embedder", "content": TEXTS[0], "add_special": True}
    ).json()
    for given in (tokens["tokens"], [tokens["tokens"]]):
        (vector,) = client.embeddings.create(model="any", input=given).data
        assert vector.embedding == expected["data"][0]["embedding"]
    (short,) = client.embeddings.create(model="any", input=TEXTS[0], dimensions=8).data
    length = math.hypot(*vector.embedding[:8])
    assert short.embedding == pytest.approx([each / length for each in vector.embedding[:8]])


def test_the_ranking_is_the_bare_engines(server, reranker):
    results = server.http.post("/v1/rerank", json=RANKING).json()["results"]
    assert results == bare(reranker, RANKING | {"documents": ["a cat", "dog", "bird"]})["results"]
    assert len({each["relevance_score"] for each in results}) == 2


def test_a_burst_waits_and_many_documents_keep_their_numbers(server):
    with (
        ThreadPoolExecutor(150) as pool,
        httpx2.Client(
            base_url=server.url, trust_env=False, timeout=300, limits=httpx2.Limits()
        ) as http,
    ):
        burst = pool.map(
            lambda _: http.post("/v1/embeddings", json={"input": "a " * 400}), range(150)
        )
        assert {each.status_code for each in burst} == {200}
    request = {"query": "cat", "texts": TEXTS, "return_text": True}
    ranked = server.http.post("/rerank", json=request).json()
    assert [TEXTS[each["index"]] for each in ranked] == [each["text"] for each in ranked]
    (alone,) = server.http.post("/rerank", json=request | {"texts": TEXTS[-1:]}).json()
    assert {each["text"]: each["score"] for each in ranked}[TEXTS[-1]] == alone["score"]


def test_ollamas_client_gets_them_too_and_cuts_a_long_input(server):
    client, fitting = ollama.Client(server.url), "a " * 510
    whole = server.http.post("/v1/embeddings", json={"input": ["cat", fitting]}).json()["data"]
    for long in (fitting + "b", fitting + "b " * 4_000_000):
        answer = client.embed("embedder:latest", ["cat", long])
        assert answer.embeddings == [each["embedding"] for each in whole]
        assert answer.prompt_eval_count == 5 + 512
    assert "was cut to the 512 tokens" in warnings(server)
    assert client.embeddings("embedder", "cat").embedding == whole[0]["embedding"]
    with pytest.raises(ollama.ResponseError, match="513 tokens, which exceeds the context of 512"):
        client.embed("embedder", fitting + "b", truncate=False)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {}, "lacks the field 'input'"),
        ("/v1/embeddings", {"input": []}, "must be a text"),
        ("/v1/embeddings", {"input": ["a", 1]}, "must be a text"),
        ("/v1/embeddings", {"input": [None]}, "`input[0]`"),
        ("/v1/embeddings", {"input": [10**6]}, "token"),
        ("/v1/embeddings", {"input": "a " * 600}, "Split it"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "have 64 dimensions"),
        ("/v1/embeddings", {"input": "a", "model": "dense"}, "Name an embedding model: embedder"),
        ("/v1/rerank", {"query": "a " * 300, "documents": ["a " * 300]}, "Split it"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "`documents[0]`"),
        ("/v1/rerank", {"query": "a"}, "documents"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, route, body, cause):
    response = server.http.post(route, json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_they_stay_and_keep_their_own_settings(server):
    eventually(lambda: server.models("state")["dense"] == "unloaded")
    assert server.models("role") == {"dense": "chat", "embedder": "embedding", "reranker": "rerank"}
    assert server.models("state") == {"dense": "unloaded", "embedder": "ready", "reranker": "ready"}
    assert server.models("context") == {"dense": 1024, "embedder": 512, "reranker": 512}
    assert [plan["settings"]["kv_k"] for plan in server.models("plan").values()] == [
        "q8_0",
        "f16",
        "f16",
    ]


def test_alone_and_on_a_llama_server(embedder, reranker, further_server, llama_server):
    expected = bare(embedder, {"input": "cat"})["data"][0]["embedding"]
    for engine in (further_server, llama_server):
        with serving(embedder, reranker, "--engine", engine, "--vram", "0") as server:
            (vector,) = server.http.post("/v1/embeddings", json={"input": "cat"}).json()["data"]
            assert vector["embedding"] == pytest.approx(expected, abs=1e-3)
            assert len(server.http.post("/v1/rerank", json=RANKING).json()["results"]) == 2
            assert "lacks a chat model" in server.complete("a").text


def test_a_decoder_embeds_when_it_is_told_to(dense):
    with serving(dense, "--pooling", "last", "--context", "1k") as server:
        answer = ollama.Client(server.url).embed("any", "a" * 5000)
        assert (len(answer.embeddings[0]), answer.prompt_eval_count) == (128, 1023)
    with serving(dense) as server:
        refused = server.http.post("/v1/embeddings", json={"input": "a"})
        assert (refused.status_code, "lacks an embedding model" in refused.text) == (404, True)


def test_the_header_tells_what_a_model_is_for(dense, reranker, tmp_path):
    kinds = {"cls": gguf.PoolingType.CLS, "mean": None, "rank": gguf.PoolingType.RANK}
    for name, stated in kinds.items():
        assert load_model(models.encoder(tmp_path / name, pooling=stated)).pooling == name
    assert (load_model(dense).pooling, load_model(reranker).pooling) == (None, "rank")


def test_the_other_commands(embedder):
    done = tightfit("run", embedder, "Hello")
    assert (done.returncode, "writes no text" in done.stderr) == (2, True)
    plan = json.loads(tightfit("plan", embedder, "--context", "100k", "--json").stdout)
    assert (plan["ram"]["kv"], plan["settings"]["context"], plan["settings"]["ubatch"]) == (
        0,
        512,
        512,
    )
    assert "at most 512 tokens" in plan["notices"][0]
    assert "--embeddings" in tightfit("plan", embedder, "--emit", "sh").stdout
