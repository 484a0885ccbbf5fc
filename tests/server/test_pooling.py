"""Embeddings, classes and scores over HTTP and gRPC, with real clients, against transformers."""

import base64
import json

import grpc
import ml_dtypes
import numpy as np
import openai
import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.v1 import inference_pb2 as pb
from tests.models.test_pooling import LIMITS, MEAN, RERANKER, TEMPLATE, assert_close, means, unit
from tests.server.harness import in_process, refused, serving, wait_for
from tests.server.http.support import JSON, send
from tests.server.http.test_malformed import FEW, MANY, variants
from tests.tiny_poolers import TEXTS, add_pipeline, run, text, write

KEY, OTHER_KEY = "key", "other"
WITH_KEY = [("authorization", f"Bearer {KEY}")]
QUERY, DOCUMENTS = text(4, 1), TEXTS[:3]


def served(folder, reference, **options):
    config = resolve(EngineOptions(model=str(folder), **LIMITS, **options))
    with (
        Client.in_thread(Frontend(config)) as client,
        in_process(client, api_key=(KEY, OTHER_KEY), served_model_name=("m",)) as server,
    ):
        server.reference = reference
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    reference = write(folder, "Bert")
    add_pipeline(folder, MEAN, prompts={"query": "query: "})
    template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    overrides = {"is_matryoshka": True}
    yield from served(folder, reference, hf_overrides=overrides, chat_template=template)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    yield from served(folder, write(folder, "Bert", "ForSequenceClassification", id2label={0: "x"}))


def post(server, path, body, key=KEY):
    body = body if isinstance(body, str) else json.dumps(body)
    return send(server, "POST", path, body, JSON | {"Authorization": f"Bearer {key}"})


def relevance(server, documents=DOCUMENTS):
    return [run(*server.reference, QUERY, each).logits[0, 0].sigmoid() for each in documents]


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
def test_the_openai_client_embeds_texts_and_token_ids(embedder, form):
    url, (model, tokenizer) = f"{embedder.url}/v1", embedder.reference
    client = openai.OpenAI(base_url=url, api_key=KEY, _strict_response_validation=form == "float")
    token_ids = tokenizer(TEXTS).input_ids
    for given in (TEXTS, token_ids):
        answer = client.embeddings.create(model="m", input=given, encoding_format=form)
        assert_close([each.embedding for each in answer.data], means(model, tokenizer))
        assert [each.index for each in answer.data] == list(range(len(TEXTS)))
        assert answer.usage.prompt_tokens == sum(map(len, token_ids))
    [cut] = client.embeddings.create(
        model="m", input=token_ids[1], dimensions=7, encoding_format=form
    ).data
    assert_close(cut.embedding, unit(means(model, tokenizer)[1][:7]))


def test_langchains_ids_are_refused_or_decoded_but_never_taken_for_the_models(
    embedder, monkeypatch
):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # In the place of OpenAI's vocabulary, which is a download. Its ids are all valid for the model.
    ranks = {bytes([byte]): rank for rank, byte in enumerate(b" abcdefghijklmnopqrstuvwxyz")}
    letters = tiktoken.Encoding("letters", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: letters)

    def embedded(server, texts):
        address = {"model": "m", "base_url": f"{server.url}/v1", "api_key": KEY}
        return OpenAIEmbeddings(**address).embed_documents(texts)

    with pytest.raises(openai.BadRequestError, match="--tiktoken-encoding cl100k_base"):
        embedded(embedder, ["a b"])
    bare = {"input": [5, 6], "add_special_tokens": False}
    assert post(embedder, "/v1/embeddings", bare).status == 200
    with in_process(embedder.client, served_model_name=("m",), tiktoken_encoding="x") as server:
        assert_close(embedded(server, TEXTS), means(*embedder.reference))
        own = post(server, "/v1/embeddings", {"input": embedder.reference[1]("a b").input_ids})
        assert_close([own.json["data"][0]["embedding"]], means(*embedder.reference, ["a b"]))
        for ids in ([99], [-1], [2**70], [1, "a"], [1, 1.5]):
            assert post(server, "/v1/embeddings", {"input": ids}).status == 400


def test_base64_has_the_type_and_the_byte_order_that_are_asked_for(embedder):
    body = {"input": "a", "encoding_format": "base64", "embed_dtype": "bfloat16"}
    [data] = post(embedder, "/v1/embeddings", body | {"endianness": "big"}).json["data"]
    words = np.frombuffer(base64.b64decode(data["embedding"]), ">u2").astype(np.uint16)
    [wanted] = means(*embedder.reference, ["a"])
    assert_close(words.view(ml_dtypes.bfloat16).astype(float), wanted, 2**-9)


def test_a_named_prompt_and_a_chat_are_written_before_they_are_embedded(embedder):
    [named] = post(embedder, "/v1/embeddings", {"input": "b", "prompt_name": "query"}).json["data"]
    messages = [{"role": "user", "content": "query: b"}]
    body = {"messages": messages, "add_special_tokens": True}
    [chat] = post(embedder, "/v1/embeddings", body).json["data"]
    wanted = means(*embedder.reference, ["query: b"])
    assert_close([named["embedding"], chat["embedding"]], wanted * 2)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/score", ("queries", "documents")),
        ("/v1/score", ("text_1", "text_2")),
        ("/score", ("data_1", "data_2")),
        ("/score", ("queries", "items")),
    ],
)
def test_pairs_are_scored_under_each_of_vllms_names(classifier, path, names):
    answer = post(classifier, path, dict(zip(names, (QUERY, DOCUMENTS), strict=True))).json
    assert_close([each["score"] for each in answer["data"]], relevance(classifier), 1e-5)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_returns_the_best_documents_first(classifier, path):
    answer = post(classifier, path, {"query": QUERY, "documents": DOCUMENTS, "top_n": 2}).json
    best = np.argsort(relevance(classifier))[::-1][:2].tolist()
    assert [each["index"] for each in answer["results"]] == best
    assert [each["document"]["text"] for each in answer["results"]] == [DOCUMENTS[i] for i in best]


def test_a_document_is_cut_to_its_own_limit(classifier):
    body = {"queries": QUERY, "documents": text(500), "max_tokens_per_doc": 5}
    [data] = post(classifier, "/score", body).json["data"]
    assert_close([data["score"]], relevance(classifier, [text(500)[:9]]), 1e-5)


def test_classes_have_their_labels_on_both_protocols(classifier):
    logit = run(*classifier.reference, "a b").logits[0]
    [data] = post(classifier, "/classify", {"input": "a b"}).json["data"]
    assert (data["label"], data["num_classes"]) == ("x", 1)
    assert_close(data["probs"], logit.sigmoid(), 1e-5)
    request = pb.ClassifyRequest(texts=["a b"], options={"use_activation": False})
    [result] = classifier.stub.Classify(request, metadata=WITH_KEY).classifications
    assert result.label == "x"
    assert_close(result.probs, logit)


def test_grpc_embeds_scores_and_reranks(embedder, classifier):
    model, tokenizer = embedder.reference
    token_ids = [{"ids": each} for each in tokenizer(TEXTS).input_ids]
    for request in (pb.EmbedRequest(texts=TEXTS), pb.EmbedRequest(token_ids=token_ids)):
        answer = embedder.stub.Embed(request, metadata=WITH_KEY)
        assert_close([each.values for each in answer.embeddings], means(model, tokenizer))
        assert answer.usage.prompt_tokens == sum(len(each["ids"]) for each in token_ids)
    stub, wanted = classifier.stub, relevance(classifier)
    request = pb.ScoreRequest(queries=[QUERY], documents=DOCUMENTS)
    assert_close(stub.Score(request, metadata=WITH_KEY).scores, wanted, 1e-5)
    request = pb.RerankRequest(query=QUERY, documents=DOCUMENTS, top_n=1)
    [best] = stub.Rerank(request, metadata=WITH_KEY).results
    assert best.index == np.argmax(wanted)
    assert stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=WITH_KEY).task == "classify"


@pytest.mark.parametrize(
    ("method", "asked", "message"),
    [
        ("Embed", pb.EmbedRequest(), "from 1 to"),
        ("Embed", pb.EmbedRequest(texts=["a"], token_ids=[{"ids": [1]}]), "not both"),
        ("Embed", pb.EmbedRequest(token_ids=[{"ids": [-1]}]), "token id"),
        ("Embed", pb.EmbedRequest(texts=["a"], options={"dimensions": 0}), "dimensions"),
        ("Classify", pb.ClassifyRequest(texts=["a"]), "does not classify"),
        ("Score", pb.ScoreRequest(queries=["a"]), "documents"),
        ("Rerank", pb.RerankRequest(query="a", documents=["b"], top_n=-1), "top_n"),
        ("Rerank", pb.RerankRequest(query="a", documents=["b"], instruction="c"), "no use for"),
        ("Generate", pb.GenerateRequest(text="a"), "does not generate"),
    ],
)
def test_grpc_refuses_a_bad_request_and_one_with_no_key(embedder, method, asked, message):
    call = getattr(embedder.stub, method)
    assert message in refused(grpc.StatusCode.INVALID_ARGUMENT, call, asked, metadata=WITH_KEY)
    refused(grpc.StatusCode.UNAUTHENTICATED, call, asked)


COMMON = {"model": "m", "use_activation": True, "truncate_prompt_tokens": 8, "cache_salt": "s"}
COMMON |= {"truncation_side": "left", "request_id": "r"}
PAIRS = {"documents": ["b", "c"], "max_tokens_per_query": 2, "max_tokens_per_doc": 2}
PAIRS |= {"instruction": None, "chat_template_kwargs": {}}
ENCODING = {"encoding_format": "base64", "embed_dtype": "fp8_e4m3", "endianness": "big"}
REQUESTS = [
    ("embedder", "/v1/embeddings", {"input": ["b"], "prompt_name": "query", "dimensions": 4}),
    ("embedder", "/v1/embeddings", {"input": [[0, 5, 2], [0, 2]], **ENCODING}),
    ("embedder", "/v1/embeddings", {"messages": [{"role": "user", "content": "b"}]}),
    ("embedder", "/score", {"queries": "a", **PAIRS}),
    ("classifier", "/classify", {"input": [5, 6], "add_special_tokens": False}),
    ("classifier", "/score", {"queries": ["a", "d"], **PAIRS}),
    ("classifier", "/rerank", {"query": "a", "top_n": 1, "return_documents": True, **PAIRS}),
    ("embedder", "/invocations", {"input": ["b"]}),
    ("classifier", "/invocations", {"query": "a", **PAIRS}),
]


@pytest.mark.parametrize("replacements", [FEW, pytest.param(MANY, marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize(("name", "path", "fields"), REQUESTS, ids=range(len(REQUESTS)))
def test_a_malformed_request_is_served_or_refused(request, name, path, fields, replacements):
    server, valid = request.getfixturevalue(name), json.dumps(COMMON | fields)
    assert post(server, path, valid).status == 200
    assert post(server, path, valid, key="wrong").status == 401
    broken = [valid[:-1], "[]", "{}", *(valid.replace(f'"{c}"', r'"\ud800"') for c in "abr")]
    for body in (*broken, *variants(COMMON | fields, replacements)):
        response = post(server, path, body)
        assert response.status in (200, 400, 404), (body, response.text)
        assert response.status == 200 or response.json["error"]["message"]
    wait_for(lambda: not server.service._parts.admissions.num_taken)


def test_an_embedding_model_refuses_to_generate_and_counts_its_tokens(embedder):
    response = post(embedder, "/v1/completions", {"prompt": "a"})
    assert response.status == 400 and "/v1/embeddings" in response.json["error"]["message"]
    [metrics] = embedder.service._parts.metrics.engines
    before = metrics.prompt_tokens
    post(embedder, "/v1/embeddings", {"input": ["a b", "c"]})
    assert metrics.prompt_tokens - before == 7 and not metrics.generation_tokens


@pytest.mark.slow
def test_a_reranker_uses_the_operators_template_and_each_key_its_own_cache(tmp_path):
    reference = write(tmp_path, "Qwen3", "ForCausalLM")
    logits = run(*reference, f"c query: {QUERY} : {text(40)}").logits[0, -1]
    wanted = logits[reference[1].convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
    request = pb.ScoreRequest(queries=[QUERY], documents=[text(40)], instruction="c")
    for server in served(tmp_path, reference, hf_overrides=RERANKER, chat_template=TEMPLATE):
        for key, cached in ((KEY, 0), (OTHER_KEY, 0), (KEY, 32)):
            answer = server.stub.Score(request, metadata=[("authorization", f"Bearer {key}")])
            assert_close(answer.scores, [wanted])
            assert answer.usage.cached_tokens == cached


@pytest.mark.slow
def test_langchain_embeds_with_a_real_model_from_vllms_command(tmp_path):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The cat sleeps on the mat.", "Interest rates rose again.", "It may rain tomorrow."]
    wanted = SentenceTransformer(name, device="cpu").encode(texts)
    flags = ["--runner", "pooling", "--max-num-batched-tokens=256", "--enforce-eager"]
    with serving(tmp_path, name, *flags) as server:
        address = {"model": name, "base_url": f"{server.ready().url}/v1", "api_key": "none"}
        # These are its two ways to send text. By default it sends the ids of OpenAI's tokenizer.
        for way in ({"check_embedding_ctx_length": False}, {"tiktoken_enabled": False}):
            client = OpenAIEmbeddings(**address, **way)
            assert_close(client.embed_documents(texts), wanted)
        [found] = InMemoryVectorStore.from_texts(texts, client).similarity_search("weather", k=1)
        assert found.page_content == texts[2]
