"""`text-generation-launcher`, and TLS."""

import json
import os
import shutil
import subprocess
from unittest.mock import patch

import grpc
import pytest
import trustme

from forebay.cli import launcher
from forebay.runtime.errors import StartupError
from tests.support.server import PATIENCE, environment, refusal, serving
from tests.support.tgis import EXHAUSTED, INVALID, LAUNCHER, connect, failure, pb


@pytest.fixture(scope="module")
def launched(tiny, tmp_path_factory):
    """A launched server, whose model's tokenizer adds a BOS."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("launched") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos = "<|im_start|>"
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {bos: {"id": bos, "ids": [1], "tokens": [bos]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    variables = {"MODEL_NAME": folder, "PORT": 0, "MAX_SEQUENCE_LENGTH": 64, "MAX_BATCH_SIZE": 1, "NUM_GPUS": 1}
    variables |= {"DEFAULT_INCLUDE_STOP_SEQS": "false", "PREFIX_STORE_PATH": "", "MAX_BATCH_WEIGHT": 9, "DTYPE": ""}
    flags = ["--grpc-port", 0, "--max-concurrent-requests", 3, "--json-output", "--max-batch-weight", 5]
    with serving(*flags, command=LAUNCHER, **variables) as server, connect(server) as server.tgis:
        yield server


def test_what_it_says_and_serves(launched):
    assert launched.log.count("MAX_BATCH_WEIGHT has no meaning") == 1
    assert launched.log.count("no meaning") == 1 and "adapters" not in launched.log
    assert {json.loads(line)["level"] for line in launched.log.splitlines()} == {"info", "warning"}
    assert launched.grpc_address.startswith("127.0.0.1:")
    assert launched.tgis.info() == pb.ModelInfoResponse(max_sequence_length=64, max_new_tokens=63)
    refusal(launched.http.post("/v1/completions", json={"prompt": "TLS would not guard this"}), 404)
    assert [launched.http.get(path).status_code for path in ("/live", "/", "/status")] == [200, 404, 404]


def test_token_limit_and_the_default_for_stops(launched):
    response = launched.tgis.generate(new=63)
    assert (response.input_token_count, response.generated_token_count) == (5, 59)
    assert response.stop_reason == pb.TOKEN_LIMIT
    assert launched.tgis.generate(stopping={"stop_sequences": [response.text[9:20]]}).text == response.text[:9]


def test_bos_survives_truncation_in_generate_but_not_in_tokenize(launched):
    response = launched.tgis.generate(truncate_input_tokens=3, response={"input_tokens": True})
    assert [info.text for info in response.input_tokens] == ["<|im_start|>", "Ġa", "Ġtime"]
    whole, tail = (launched.tgis.tokenize("Once upon", return_tokens=True, truncate_input_tokens=n)[0] for n in (0, 2))
    assert (whole.tokens, tail.tokens) == (["<|im_start|>", "Once", "Ġupon"], ["Once", "Ġupon"])


def test_a_text_that_is_far_too_long_is_still_counted(launched):
    message = failure(INVALID, launched.tgis.generate, " a" * 10_000)
    assert message == "input tokens (10001) plus prefix length (0) must be < 64"


def test_each_input_counts_toward_the_limit_and_time_runs_in_the_queue(launched):
    tgis = launched.tgis
    launched.engine.suspend()
    try:
        streams = [tgis.stream(), tgis.stream()]
        for stream in streams:
            next(stream)
        assert failure(EXHAUSTED, tgis.batch, ["a", "b"]) == "Model is overloaded"
        late = tgis.stream(stopping={"time_limit_millis": 1}, response={"input_tokens": True})
        assert next(late) == pb.GenerationResponse(input_token_count=5)
    finally:
        launched.engine.resume()
    assert list(late) == [pb.GenerationResponse(stop_reason=pb.TIME_LIMIT)]
    assert [list(stream)[-1].generated_token_count for stream in streams] == [20, 20]
    launched.wait_until_idle()


def test_the_variables_for_tracing():
    def options(**variables):
        with patch.dict(os.environ, variables):
            otlp = launcher.otlp_options(launcher.parse(["--otlp-endpoint", "http://127.0.0.1:1"]))
            return otlp.otlp_traces_endpoint, otlp.otlp_service_name, os.environ["OTEL_TRACES_SAMPLER"]

    assert options() == ("http://127.0.0.1:1", "text-generation-inference.router", "always_on")
    assert options(OTEL_SERVICE_NAME="a", OTEL_TRACES_SAMPLER="always_off")[1:] == ("a", "always_off")
    assert options(OTEL_SERVICE_NAME="a", OTLP_SERVICE_NAME="b")[1] == "b"


def test_the_gpus_variables(monkeypatch):
    for name, value in {"DEVICE": "cuda:1", "GPU_MEMORY": "50%", "BATCH_INVARIANT": "true"}.items():
        monkeypatch.setenv(f"FOREBAY_{name}", value)
    options, _ = launcher.translate(launcher.parse(["--model-name", "m"]))
    assert (options.device, options.gpu_memory, options.batch_invariant) == ("cuda:1", "50%", True)


@pytest.mark.parametrize(
    ("variables", "driver", "shards"),
    [
        ({"NUM_SHARD": "2"}, False, 2),
        ({"NUM_GPUS": "4", "NUM_SHARD": "4"}, True, 4),
        ({"NUM_GPUS": "0"}, False, 1),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "NVIDIA_VISIBLE_DEVICES": "a,b,c"}, True, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "a,b,c"}, True, 3),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, True, 1),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "NUM_SHARD": "1"}, True, 1),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "FOREBAY_DEVICE": "cuda:1"}, True, 1),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, False, 1),
    ],
    ids=str,
)
def test_the_number_of_shards(monkeypatch, variables, driver, shards):
    monkeypatch.setattr("forebay.backends.choice.has_driver", lambda: driver)
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options, _ = launcher.translate(launcher.parse(["--model-name", "m"]))
    assert options.tensor_parallel_size == shards


@pytest.mark.parametrize(("flags", "tried"), [([], [3, 1]), (["--num-shard", "3"], [3]), (["--num-gpus", "3"], [3])])
def test_only_shards_that_nobody_asked_for_give_way_to_one(monkeypatch, caplog, flags, tried):
    started = []

    def run(config, _):
        started.append(config.options.tensor_parallel_size)
        raise StartupError(f"--tensor-parallel-size is {started[-1]}.")

    monkeypatch.setattr("forebay.cli.server.run", run)
    monkeypatch.setattr("forebay.backends.choice.has_driver", lambda: True)
    monkeypatch.setattr("forebay.runtime.logs.choose", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["launcher", "--model-name", "m", *flags])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    with pytest.raises(StartupError, match=f"--num-shard is {tried[-1]}"):
        launcher.launch()
    assert started == tried and ("one is tried. --num-shard is 3" in caplog.text) == (not flags)


def test_no_memory_is_spent_on_images_which_tgis_cannot_send():
    options, _ = launcher.translate(launcher.parse(["--model-name", "m"]))
    assert options.max_images == 0


def test_default_ports(monkeypatch):
    monkeypatch.delenv("PORT", raising=False)
    given = launcher.parse(["--model-name", "m", "--output-special-tokens", "--dtype-str", "float16"])
    options, grpc = launcher.translate(given)
    assert (given.port, grpc.grpc_port, options.max_num_seqs + options.max_queued) == (3000, 8033, 512)
    assert (options.dtype, grpc.tgis_output_special_tokens, grpc.tgis_exclude_stop_sequences) == (
        "float16",
        True,
        False,
    )


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"MODEL_NAME": ""}, "MODEL_NAME"),
        ({"NUM_SHARD": "2", "NUM_GPUS": "4"}, "NUM_SHARD is 2, but NUM_GPUS is 4"),
        ({"NUM_SHARD": "0"}, "--num-shard"),
        ({"NUM_GPUS": "4"}, "--num-shard is 4, but 6 attention heads"),
        ({"QUANTIZE": "gptq"}, "QUANTIZE"),
        ({"DTYPE_STR": "int8"}, "int8"),
        ({"DTYPE": "float16", "DTYPE_STR": "float32"}, "DTYPE and DTYPE_STR"),
        ({"TLS_CERT_PATH": "cert.pem"}, "--tls-key-path"),
        ({"TLS_CERT_PATH": "cert.pem", "TLS_KEY_PATH": "key.pem"}, "cert.pem"),
        ({"MAX_SEQUENCE_LENGTH": "99999"}, "--max-sequence-length is 99999"),
        (
            {"MAX_SEQUENCE_LENGTH": "64", "MAX_PROMPT_PREFIX_LENGTH": "64", "PREFIX_STORE_PATH": "."},
            "prefix-length is 64",
        ),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, monkeypatch, variables, named):
    for name, value in ({"MODEL_NAME": str(tiny), "PORT": "0", "GRPC_PORT": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.argv", ["launcher"])
    monkeypatch.setattr("forebay.runtime.logs.choose", lambda *_: None)  # The log of this process is pytest's.
    with pytest.raises(StartupError, match=named):
        launcher.launch()


def test_an_encoder_decoder_without_a_family_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "marian", "is_encoder_decoder": True}))
    variables = environment(MODEL_NAME=tmp_path, PORT=0, GRPC_PORT=0)
    done = subprocess.run(LAUNCHER, env=variables, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "The encoder-decoders that run are" in done.stderr


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tiny, tmp_path, mutual):
    def credentials(identity=None):
        own = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()) if identity else ()
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *own)

    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    paths = {}
    files = {"TLS_CERT_PATH": certificate.cert_chain_pems[0], "TLS_KEY_PATH": certificate.private_key_pem}
    for name, pem in (files | ({"TLS_CLIENT_CA_CERT_PATH": authority.cert_pem} if mutual else {})).items():
        paths[name] = tmp_path / name
        paths[name].write_bytes(b"\xef\xbb\xbf" + pem.bytes().replace(b"\n", b"\r\n"))
    with serving("--model-name", tiny, "-p", 0, "-g", 0, command=LAUNCHER, **paths) as server:
        with connect(server, credentials(authority.issue_cert("client") if mutual else None)) as client:
            assert client.generate().generated_token_count == 20
        without_a_trusted_certificate = [credentials(), credentials(trustme.CA().issue_cert("client"))]
        for refused in [None, *without_a_trusted_certificate] if mutual else [None]:
            with connect(server, refused) as client:
                failure(grpc.StatusCode.UNAVAILABLE, client.info)
        with connect(server, credentials(authority.issue_cert("client"))) as client:
            server.engine.suspend()
            next(stream := client.stream())
            next(watch := client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b""))
            server.process.terminate()  # It drains.
            assert list(watch) == [b"\x08\x02"]  # NOT_SERVING
            server.engine.resume()
            assert list(stream)[-1].generated_token_count == 20
        assert server.process.wait(PATIENCE) == 0
