"""The TGIS contract, through caikit's stubs."""

import math
import random

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from forebay.api.tgis.errors import TEMPLATES
from forebay.runtime.errors import Reason
from tests.support.server import CONTEXT
from tests.support.tgis import DETAILS, EXHAUSTED, INVALID, failure, pb


def test_the_schema_is_the_stubs_own(tgis):
    def shape(message):
        return {
            "fields": {
                (f.name, f.number, f.type, f.is_repeated, f.has_presence, getattr(f.message_type, "full_name", None))
                for f in message.fields
            },
            "enums": {f.name: {v.name: v.number for v in f.enum_type.values} for f in message.fields if f.enum_type},
            "nested": {nested.name: shape(nested) for nested in message.nested_types},
        }

    def methods(file):
        [service] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb).service
        return [(m.name, m.input_type, m.output_type, m.server_streaming) for m in service.method]

    reflection = ProtoReflectionDescriptorDatabase(tgis.channel)
    assert {"fmaas.GenerationService", "grpc.health.v1.Health"} <= set(reflection.get_services())
    ours = descriptor_pool.DescriptorPool(reflection).FindServiceByName("fmaas.GenerationService").file
    assert reflection.FindFileContainingSymbol("grpc.health.v1.Health.Check").package == "grpc.health.v1"
    assert methods(ours) == methods(pb.DESCRIPTOR)
    for name, message in pb.DESCRIPTOR.message_types_by_name.items():
        assert shape(ours.message_types_by_name[name]) == shape(message)


def test_health(tgis):
    stub, answers = health_pb2_grpc.HealthStub(tgis.channel), health_pb2.HealthCheckResponse
    for name in ("", "fmaas.GenerationService"):
        assert stub.Check(health_pb2.HealthCheckRequest(service=name)).status == answers.SERVING
    failure(grpc.StatusCode.NOT_FOUND, stub.Check, health_pb2.HealthCheckRequest(service="other"))
    assert next(stub.Watch(health_pb2.HealthCheckRequest())).status == answers.SERVING


def test_model_info_and_defaults(tgis, server):
    assert tgis.info() == pb.ModelInfoResponse(max_sequence_length=CONTEXT, max_new_tokens=1024)
    assert tgis.batch([]) == []
    text = server.complete(max_tokens=20).choices[0].text
    expected = pb.GenerationResponse(generated_token_count=20, text=text, input_token_count=4, stop_reason="MAX_TOKENS")
    assert tgis.generate() == expected
    assert tgis.generate(sampling={"temperature": 0.01, "top_p": 7, "seed": 5}) == expected  # GREEDY ignores these.


def test_a_batch_keeps_its_order(tgis):
    texts = ["a b c", "🌊", "Once upon a time " * 50]
    assert tgis.batch(texts) == [tgis.generate(text) for text in texts]


def test_seeds(tgis):
    first, second = tgis.batch(["Hi", "Hi"], method="SAMPLE")
    assert first.seed != second.seed and first.text != second.text and max(first.seed, second.seed) < 2**32
    assert tgis.generate("Hi", method="SAMPLE", sampling={"seed": first.seed, "temperature": 1}) == first
    for seed in (0, 2**64 - 1):
        first, second = tgis.batch(["Hi", "Hi"], method="SAMPLE", sampling={"seed": seed})
        assert first == second and first.seed == seed


def sampled(name, *values):
    return [{"method": "SAMPLE", "sampling": {name: value}} for value in values]


TGIS_MESSAGES = {
    "temperature must be >= 0.05": sampled("temperature", 0.04, -1, math.nan),
    "top_p must be > 0.0 and <= 1.0": sampled("top_p", 1.1, -0.1),
    "top_k must be strictly positive": sampled("top_k", 2**31),
    "typical_p must be <= 1.0": sampled("typical_p", 1.1, math.nan),
    "max_new_tokens must be <= 1024": [{"new": 1025}],
    "min_new_tokens must be <= max_new_tokens": [{"stopping": {"min_new_tokens": 21}}],
    "repetition_penalty must be > 0.0": [{"decoding": {"repetition_penalty": -1}}],
    "length_penalty must be >= 1.0 and <= 10.0": [
        {"decoding": {"length_penalty": {"decay_factor": factor}}} for factor in (0, 0.9, 10.1, math.nan)
    ],
    "can specify at most 6 non-empty stop sequences, each not more than 240 UTF8 bytes": [
        {"stopping": {"stop_sequences": stops}} for stops in (list("abcdefg"), [""], ["é" * 121])
    ],
    "must request input and/or generated tokens to request extra token detail": [
        {"response": {name: 1}} for name in ("token_logprobs", "token_ranks", "top_n_tokens")
    ],
    f"input tokens ({CONTEXT}) plus prefix length (0) must be < {CONTEXT}": [
        {"text": " a" * CONTEXT, "stopping": {"min_new_tokens": count}} for count in (0, 6)
    ],
    f"input tokens ({CONTEXT - 5}) plus prefix length (0) plus min_new_tokens (6) must be <= {CONTEXT}": [
        {"text": " a" * (CONTEXT - 5), "stopping": {"min_new_tokens": 6}}
    ],
}


@pytest.mark.parametrize("message", TGIS_MESSAGES)
def test_a_mistake_gets_tgiss_exact_message(tgis, message):
    for fields in TGIS_MESSAGES[message]:
        assert failure(INVALID, tgis.generate, **fields) == message
        assert failure(INVALID, lambda fields=fields: list(tgis.stream(**fields))) == message


def test_every_reason_has_tgiss_wording():
    assert set(TEMPLATES) == set(Reason)


def test_a_time_limit_still_gives_a_token(tgis, server):
    stopping = {"min_new_tokens": 1024, "time_limit_millis": 1}
    with server.stalled():
        streams = [tgis.stream(text, new=1024, stopping=stopping) for text in ("Hi", " b" * 2000)]
        for stream in streams:
            next(stream)
        server.skip(1)
    for last in [*(list(stream)[-1] for stream in streams), tgis.generate(new=1024, stopping=stopping)]:
        assert last.stop_reason == pb.TIME_LIMIT and 1 <= last.generated_token_count < 1024


def test_a_time_limit_drops_the_inputs_that_are_queued_but_not_one_that_has_begun(tgis):
    """The server runs 128 sequences at once, and no step finishes one of these prompts."""
    responses = tgis.batch([f"{index}" + " b" * 2100 for index in range(130)], stopping={"time_limit_millis": 1})
    assert {response.stop_reason for response in responses} == {pb.TIME_LIMIT}
    counts = [response.generated_token_count for response in responses]
    assert any(counts) and counts.count(0) > 100


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"method": 2}, "method"),
        ({"decoding": {"repetition_penalty": 101}}, "repetition_penalty is 101"),
        ({"response": {"generated_tokens": True, "top_n_tokens": 21}}, "top_n_tokens"),
        ({"prefix_id": "{tuned}"}, "can't retrieve prompt prefix with id '{tuned}': This server has no prefix store"),
        ({"prefix_id": ""}, "PREFIX_STORE_PATH"),
        ({"adapter_id": "lora"}, "--lora-modules"),
        ({"decoding": {"regex": "a("}}, "regex"),
        ({"decoding": {"format": 2}}, "format"),
        ({"text": ""}, "empty"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_mistake_fails_the_whole_call(tgis, fields, named):
    assert named in failure(INVALID, tgis.generate, **fields)
    assert named in failure(INVALID, lambda: list(tgis.stream(**fields)))


def test_calls_that_are_no_requests(tgis):
    assert failure(INVALID, lambda: list(tgis.stub.GenerateStream(pb.SingleGenerationRequest()))) == "missing request"
    raw = "/fmaas.GenerationService/Generate"
    assert "not a valid" in failure(INVALID, tgis.channel.unary_unary(raw), b"\xff\xff")
    assert "no request" in failure(INVALID, tgis.channel.stream_unary(raw), iter([]))
    assert failure(EXHAUSTED, tgis.batch, ["a"] * 2000) == "Model is overloaded"
    assert "over the limit of" in failure(EXHAUSTED, tgis.generate, "a" * (5 << 20))


def test_truncation_keeps_the_tail(tgis):
    text = "x " * (2 * CONTEXT) + "Once upon a time"
    cut = tgis.generate(text, truncate_input_tokens=4, response={"input_text": True})
    assert cut.input_token_count == 4 and cut.text == text + tgis.generate(" Once upon a time").text


def test_tokenize(tgis, tokenizer):
    text = "Café 🌊 waits."
    [whole, empty] = tgis.tokenize(text, "", return_tokens=True, return_offsets=True)
    assert list(whole.tokens) == tokenizer.tokenize(text) and whole.token_count == len(whole.tokens)
    spans = tokenizer(text, return_offsets_mapping=True).offset_mapping
    assert [text.encode()[o.start : o.end].decode() for o in whole.offsets] == [text[a:b] for a, b in spans]
    assert empty == pb.TokenizeResponse() and tgis.tokenize() == []
    [tail] = tgis.tokenize(text, return_tokens=True, return_offsets=True, truncate_input_tokens=2)
    assert tail == pb.TokenizeResponse(token_count=2, tokens=whole.tokens[-2:], offsets=whole.offsets[-2:])
    assert tgis.tokenize(text) == [pb.TokenizeResponse(token_count=whole.token_count)]


def test_stop_sequences_and_the_order_of_checks(tgis, server):
    def run(new=20, **stopping):
        with server.replying(" five, six, seven, eight"):
            r = tgis.generate(new=new, stopping={"stop_sequences": ["ve, s", "never"]} | stopping)
        return r.text, r.generated_token_count, pb.StopReason.Name(r.stop_reason), r.stop_sequence

    assert run() == run(min_new_tokens=3) == (" five, s", 3, "STOP_SEQUENCE", "ve, s")
    assert run(include_stop_sequence=False) == (" fi", 3, "STOP_SEQUENCE", "ve, s")
    assert run(new=3) == (" five, six", 3, "MAX_TOKENS", "")
    assert run(new=5, min_new_tokens=4) == (" five, six, seven", 5, "MAX_TOKENS", "")


def test_eos_is_counted_but_not_shown_and_waits_for_min_new_tokens(tgis, server):
    with server.replying("Hello there<|im_end|>"):
        ended = tgis.generate(new=99, response={"generated_tokens": True})
        assert (ended.text, ended.generated_token_count, ended.stop_reason) == ("Hello there", 3, pb.EOS_TOKEN)
        assert [token.text for token in ended.tokens] == ["Hello", "Ġthere", "<|im_end|>"]
        assert tgis.generate(new=3).stop_reason == pb.EOS_TOKEN
        assert tgis.generate(new=3, stopping={"min_new_tokens": 3}).stop_reason == pb.MAX_TOKENS


def test_details_come_only_as_asked(tgis):
    plain = tgis.generate(new=2, response={"generated_tokens": True, "input_tokens": True})
    assert [info.text for info in plain.input_tokens] == ["Once", "Ġupon", "Ġa", "Ġtime"]
    assert all(info == pb.TokenInfo(text=info.text) for info in (*plain.input_tokens, *plain.tokens))


def test_the_order_of_a_stream(tgis):
    fields = {"new": 3, "method": "SAMPLE", "sampling": {"seed": 7}, "response": DETAILS | {"input_text": True}}
    opening, inputs, *deltas = tgis.stream(**fields)
    assert opening == pb.GenerationResponse(input_token_count=4, seed=7, text="Once upon a time")
    assert [field.name for field, _ in inputs.ListFields()] == ["input_tokens"] and len(inputs.input_tokens) == 4
    assert [(d.generated_token_count, d.stop_reason, d.seed) for d in deltas] == [(1, 0, 0), (2, 0, 0), (3, 1, 7)]
    assert [info for delta in deltas for info in delta.tokens] == list(tgis.generate(**fields).tokens)


@pytest.mark.parametrize("seed", range(20))
def test_deltas_sum_to_the_whole_text(tgis, seed):
    rng, fields = random.Random(seed), {"new": 60, "method": "SAMPLE", "sampling": {"seed": seed}}
    text = tgis.generate(**fields).text
    stops = [text[at : at + rng.randint(1, 12)] + rng.choice(["", "\0"]) for at in rng.sample(range(200), 3)]
    fields["stopping"] = {"stop_sequences": stops, "include_stop_sequence": bool(seed % 2)}
    whole, (_, *deltas) = tgis.generate(**fields), tgis.stream(**fields)
    assert "".join(delta.text for delta in deltas) == whole.text and all(delta.text for delta in deltas[:-1])
    for name in ("generated_token_count", "stop_reason", "stop_sequence"):
        assert getattr(deltas[-1], name) == getattr(whole, name)


def test_metrics(tgis, server):
    def read():
        failure(INVALID, tgis.generate, new=9999)
        failure(INVALID, tgis.channel.unary_unary("/fmaas.GenerationService/Generate"), b"\xff")
        tgis.batch(["a", "b c"], new=3)
        server.wait_until_idle()
        text = server.http.get("/metrics").text
        return {
            line.rpartition(" ")[0]: float(line.split()[-1]) for line in text.splitlines() if line.startswith("tgi_")
        }

    before, after = read(), read()
    expected = {
        'tgi_request_count{kind="batch"}': 1,
        'tgi_request_count_total{kind="single"}': 1,
        "tgi_request_input_count": 3,
        'tgi_request_failure{err="validation"}': 2,
        'tgi_request_success{kind="batch",stop_reason="MAX_TOKENS"}': 2,
        "tgi_request_input_length_sum": 3,
        "tgi_request_generated_tokens_sum": 6,
        "tgi_request_duration_count": 2,
        'tgi_batch_inference_count{method="prefill"}': 1,
        'tgi_batch_inference_success{method="next_token"}': 2,
        "tgi_queue_size": 0,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
