"""A real `jaxllm serve`, through real clients."""

import math
import time

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from jaxllm.server.grpc.server import MAX_REQUEST_BYTES
from jaxllm.v1 import inference_pb2 as pb
from jaxllm.v1 import inference_pb2_grpc
from tests.server.harness import CONTEXT, PATIENCE, connect, request
from tests.tiny_models import BOS, EOS, SHAPE, byte_token, reference_model

VOCABULARY = SHAPE["vocab_size"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
CHAT = pb.Chat(messages=MESSAGES)
A = byte_token(ord("a"))


@pytest.fixture(scope="module")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def reference_logprobs(model):
    """Row i is transformers' prediction after token i."""
    import torch

    reference = reference_model(model)
    return lambda ids: reference(torch.tensor([ids])).logits[0].log_softmax(-1)


def joined(chunks):
    """The chunks of a stream, added up as the .proto describes."""
    response = pb.GenerateResponse(usage=chunks[-1].usage)
    choices = {}
    for chunk in chunks:
        choice = choices.setdefault(chunk.delta.index, pb.Choice())
        assert not choice.finish_reason
        text = choice.text + chunk.delta.text
        choice.MergeFrom(chunk.delta)
        choice.text = text
        response.prompt_logprobs.extend(chunk.prompt_logprobs)
    response.choices.extend(choices[index] for index in sorted(choices))
    assert [chunk.HasField("usage") for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return response


def failure(call, asked):
    with pytest.raises(grpc.RpcError) as caught:
        next(call(asked))  # a unary call raises before `next` is reached
    return caught.value.code(), caught.value.details()


def test_text_ids_and_messages_give_transformers_tokens(server, tokenizer, reference_logprobs):
    text_ids = tokenizer.encode("Once upon a time")
    chat_ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    for prompt, ids in [("Once upon a time", text_ids), (text_ids, text_ids), (CHAT, chat_ids)]:
        response = server.stub.Generate(
            request(prompt, temperature=0, max_tokens=8, ignore_eos=True)
        )
        (choice,) = response.choices
        predicted = reference_logprobs([*ids, *choice.token_ids]).argmax(-1).tolist()
        assert choice.token_ids == predicted[len(ids) - 1 : -1]
        assert choice.text == tokenizer.decode(list(choice.token_ids), skip_special_tokens=True)
        assert choice.finish_reason == pb.FINISH_REASON_LENGTH
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(ids), 8)


@pytest.mark.parametrize("prompt", ["Stream me", [BOS, 40, 41], CHAT], ids=["text", "ids", "chat"])
def test_a_stream_adds_up_to_the_whole_answer(server, prompt):
    asked = request(prompt, n=3, seed=7, top_k=0, max_tokens=12, logprobs=2, prompt_logprobs=1)
    whole = server.stub.Generate(asked)
    chunks = list(server.stub.GenerateStream(asked))
    streamed = joined(chunks)

    assert len(chunks) > 3
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == sum(len(c.token_ids) for c in whole.choices)
    # Batches differ between the two runs, and with them the last bits of a logprob.
    values = []
    for response in (whole, streamed):
        positions = [*response.prompt_logprobs, *(p for c in response.choices for p in c.logprobs)]
        entries = [entry for position in positions for entry in (position.token, *position.top)]
        values.append([entry.logprob for entry in entries])
        for entry in entries:
            entry.ClearField("logprob")
        response.usage.ClearField("cached_tokens")
    assert streamed == whole
    assert values[1] == pytest.approx(values[0], abs=1e-3)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_logprobs_are_transformers(server, tokenizer, reference_logprobs, count):
    prompt = tokenizer.encode("Likely stories")
    response = server.stub.Generate(
        request(prompt, seed=1, top_k=8, max_tokens=8, logprobs=count, prompt_logprobs=count)
    )
    ids = [*prompt, *response.choices[0].token_ids]
    positions = [*response.prompt_logprobs, *response.choices[0].logprobs]
    for token_id, position, row in zip(
        ids[1:], positions, reference_logprobs(ids[:-1]), strict=True
    ):
        assert position.token.token_id == token_id
        assert position.token.rank == 1 + (row > row[token_id]).sum()
        assert [entry.token_id for entry in position.top] == row.topk(count).indices.tolist()
        for entry in (position.token, *position.top):
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
    assert "".join(position.token.text for position in response.prompt_logprobs) == "Likely stories"


def test_unset_takes_the_models_default_and_zero_does_not(server):
    def choice(**sampling):
        asked = request("Zero", max_tokens=16, ignore_eos=True, **sampling)
        return server.stub.Generate(asked).choices[0]

    greedy = choice(temperature=0, top_k=0)
    assert choice().token_ids == greedy.token_ids  # the model's top_k is 1
    assert choice(top_k=0, seed=0).token_ids != greedy.token_ids
    assert choice(top_k=0, seed=0) == choice(top_k=0, seed=0)
    assert choice(top_k=0) != choice(top_k=0)
    assert (len(choice().logprobs), len(choice(logprobs=0).logprobs)) == (0, 16)
    assert choice(detokenize=False).text == "" != greedy.text


def test_each_phase_is_logged_as_it_begins(server):
    phases = ("Loading weights", "Compiling and warming up")
    places = [server.log.index(name + part) for name in phases for part in (" ...", ": done")]
    assert places == sorted(places)


def test_unset_max_tokens_runs_to_the_advertised_limit(server):
    limit = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_model_len
    asked = request([A] * (limit - 20), ignore_eos=True)
    first, again = server.stub.Generate(asked), server.stub.Generate(asked)
    assert first.usage.completion_tokens == 20
    assert first.choices[0].finish_reason == pb.FINISH_REASON_LENGTH
    assert first.usage.cached_tokens == 0
    assert limit - 20 - 16 <= again.usage.cached_tokens < limit - 20
    code, details = failure(server.stub.Generate, request([A] * (limit + 1)))
    assert code == StatusCode.INVALID_ARGUMENT
    assert str(limit) in details and str(limit + 1) in details


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"logit_bias": {A: 100}, "stop": ["aaa"]}, {"token_ids": [A] * 3, "stop_string": "aaa"}),
        ({"logit_bias": {0: 100}, "stop_token_ids": [0]}, {"token_ids": [0], "stop_token_id": 0}),
        ({"logit_bias": {EOS: 100}}, {"token_ids": [EOS]}),
    ],
)
def test_a_choice_says_what_stopped_it(server, sampling, expected):
    expected = [pb.Choice(finish_reason=pb.FINISH_REASON_STOP, **expected)]
    assert server.stub.Generate(request("Stop", **sampling)).choices == expected
    assert joined(list(server.stub.GenerateStream(request("Stop", **sampling)))).choices == expected


def test_a_prompt_has_exactly_one_bos(server, tokenizer):
    def tokens(**prompt):
        ids = server.stub.Tokenize(pb.TokenizeRequest(**prompt)).token_ids
        asked = pb.GenerateRequest(**prompt, sampling={"max_tokens": 1, "prompt_logprobs": 0})
        assert [p.token.token_id for p in server.stub.Generate(asked).prompt_logprobs] == ids[1:]
        return list(ids)

    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert tokens(chat=CHAT) == expected
    assert expected.count(BOS) == 1
    assert tokens(text="aa") == [BOS, A, A]
    assert tokens(text="aa", add_special_tokens=False) == [A, A]


def test_chat_options_shape_the_end_of_the_prompt(server):
    def rendered(**options):
        ids = server.stub.Tokenize(pb.TokenizeRequest(chat={"messages": MESSAGES, **options}))
        return server.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids.token_ids)).text

    assert rendered().endswith("Héllo</s><|turn|>assistant\n")
    assert rendered(add_generation_prompt=False).endswith("Héllo</s>")
    assert rendered(continue_final_message=True).endswith("Héllo")


BAD_REQUESTS = [
    (pb.GenerateRequest(), "no prompt"),
    (pb.GenerateRequest(text="", add_special_tokens=False), "prompt"),
    (pb.GenerateRequest(chat=CHAT, add_special_tokens=True), "add_special_tokens"),
    (request([]), "prompt"),
    (request([VOCABULARY]), "token_ids"),
    (request([-1]), "token_ids"),
    (request(pb.Chat()), "messages"),
    (request(pb.Chat(messages=[{}] * 70000)), "at most 65536"),
    (request(pb.Chat(messages=[{"content": "Who am I?"}])), "role"),
    (request(pb.Chat(messages=MESSAGES, chat_template_kwargs={"x": math.nan})), "kwargs"),
    (request("a", logit_bias={VOCABULARY: 1}), "logit_bias"),
    (request("a", stop_token_ids=[VOCABULARY]), "stop_token_ids"),
    (request("a", stop=[""]), "stop"),
    (request("a", top_k=-2), "top_k"),
    (request("a", top_p=0), "top_p"),
    (request("a", temperature=math.nan), "temperature"),
    (request("a", logprobs=1000000), "logprobs"),
    (request("a", max_tokens=0), "max_tokens"),
    (request("a", n=0), "n must"),
]


def test_bad_requests_fail_alone_and_name_the_field(server):
    good = request("Good", temperature=0, max_tokens=200, ignore_eos=True)
    expected = server.stub.Generate(good).choices
    stream = server.stub.GenerateStream(good)
    chunks = [next(stream)]
    for bad, field in BAD_REQUESTS:
        for call in (server.stub.Generate, server.stub.GenerateStream):
            code, details = failure(call, bad)
            assert code == StatusCode.INVALID_ARGUMENT and field in details, (field, details)
    assert joined([*chunks, *stream]).choices == expected
    code, details = failure(server.stub.Detokenize, pb.DetokenizeRequest(token_ids=[-1]))
    assert code == StatusCode.INVALID_ARGUMENT and "token_ids" in details


def test_a_field_of_a_later_version_is_refused(server):
    for part in (lambda r: r, lambda r: r.sampling, lambda r: r.chat, lambda r: r.chat.messages[0]):
        asked = request(CHAT, max_tokens=1)
        part(asked).MergeFromString(b"\xa0\x06\x01")  # field 100 is 1
        code, details = failure(server.stub.Generate, asked)
        assert code == StatusCode.UNIMPLEMENTED and "field 100" in details


def test_large_messages_pass_up_to_the_size_limit(server):
    megabytes = 2**20
    text = server.stub.Detokenize(pb.DetokenizeRequest(token_ids=[2] * (megabytes // 2 + 1))).text
    assert text == "<|turn|>" * (megabytes // 2 + 1)  # over gRPC's usual 4 MiB
    code, details = failure(server.stub.Generate, request("a" * (MAX_REQUEST_BYTES - 100)))
    assert code == StatusCode.INVALID_ARGUMENT and "--max-model-len" in details
    code, details = failure(server.stub.Detokenize, pb.DetokenizeRequest(token_ids=[2] * 2**21))
    assert code == StatusCode.INVALID_ARGUMENT and "at most 1048576" in details
    code, _ = failure(server.stub.Generate, request("a" * MAX_REQUEST_BYTES))
    assert code == StatusCode.RESOURCE_EXHAUSTED


def test_one_connection_carries_a_thousand_streams(server):
    expected = server.stub.Generate(request("a", max_tokens=2)).choices
    engine = server.engine()
    engine.suspend()  # so that all are open at once
    try:
        streams = [server.stub.GenerateStream(request("a", max_tokens=2)) for _ in range(1200)]
        server.stub.Tokenize(pb.TokenizeRequest(text="a"), timeout=PATIENCE)
    finally:
        engine.resume()
    assert all(joined(list(stream)).choices == expected for stream in streams)


def test_frequent_keepalives_keep_the_connection(server):
    pings = {"keepalive_time_ms": 100, "keepalive_permit_without_calls": 1}
    with connect(server.address, **pings, **{"http2.max_pings_without_data": 0}) as channel:
        inference_pb2_grpc.InferenceServiceStub(channel).GetModelInfo(pb.GetModelInfoRequest())
        states = []
        channel.subscribe(states.append)
        time.sleep(2)  # by default, a server hangs up at the third ping
        channel.unsubscribe(states.append)
    assert states == [grpc.ChannelConnectivity.READY]


def test_model_info_describes_the_model(server, model):
    info = server.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.model, info.max_model_len, info.vocab_size) == (str(model), CONTEXT, VOCABULARY)
    assert info.has_tokenizer and info.has_chat_template and info.server_version
    defaults = info.default_sampling
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.75, 1, 1)
    assert not defaults.HasField("max_tokens") and not defaults.HasField("seed")


def test_health_is_reported_and_the_start_is_logged(server):
    assert server.health() == server.health("jaxllm.v1.InferenceService") == "SERVING"
    assert server.address.startswith("127.0.0.1:") and "this machine only" in server.log


def test_a_client_can_be_built_by_reflection_alone(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert {"jaxllm.v1.InferenceService", "grpc.health.v1.Health"} <= set(database.get_services())
    pool = descriptor_pool.DescriptorPool(database)
    method = pool.FindServiceByName("jaxllm.v1.InferenceService").methods_by_name["Generate"]
    request_type = message_factory.GetMessageClass(method.input_type)
    generate = server.channel.unary_unary(
        "/jaxllm.v1.InferenceService/Generate",
        request_type.SerializeToString,
        message_factory.GetMessageClass(method.output_type).FromString,
    )
    asked = request_type(text="a", sampling={"max_tokens": 2, "logit_bias": {A: 100}})
    assert generate(asked).choices[0].text == "aa"
