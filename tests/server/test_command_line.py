"""Flags, their variables, and what is said when starting fails."""

import json
import os
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from forebay.cli import app
from forebay.config.catalog import read_model_tables
from forebay.config.options import Options
from forebay.config.server_options import GrpcOptions, RepositoryOptions
from forebay.models.hub import locate
from forebay.pipelines.model_json import read_model_json
from forebay.runtime.errors import StartupError, respell_options
from tests.support.in_process import InProcessServer
from tests.support.server import forebay, refusal, serving

SETTINGS = {
    "revision": "v2",
    "memory": "1GiB",
    "max_model_len": 64,
    "tgis_default_length": True,
    "threads": 3,
    "dtype": "auto",
    "quantize": "int4",
    "kv_cache_dtype": "int8",
    "activations": "float32",
    "weight_compression": "none",
    "device": "cuda:1",
    "backend": "torch",
    "gpu_memory": "50%",
    "batch_invariant": True,
    "weight_cache": "0",
    "speculate": "off",
    "draft_model": "small one",
    "batching": "lockstep",
    "release_after": 1.5,
    "chat_template": Path("my: own.jinja"),
    "chat_template_content_format": "openai",
    "tool_call_parser": "hermes",
    "allowed_media_domains": ("images.example.com",),
    "reasoning_parser": "qwen3",
    "language_model_only": True,
    "mmproj": "auto",
    "limit_mm_per_prompt": '{"image": 4}',
    "image_max_tokens": 300,
    "image_max_pixels": 1000,
    "kv_cache_dir": Path("my cache"),
    "kv_cache_dir_size": "3GiB",
    "max_num_seqs": 5,
    "max_queued": 7,
    "scheduler_policy": "guaranteed-no-evict",
    "client_timeout": 2.5,
    "prefix_store_path": "my prefixes",
    "prompt_cache_size_mb": 3,
    "max_prompt_prefix_length": 11,
    "trust_request_chat_template": True,
    "lora_modules": ("a=one", "b=other"),
    "allow_lora_loading": True,
    "max_lora_rank": 8,
}
GRPC = {
    "grpc_port": 10,
    "tgis_max_new_tokens": 12,
    "tgis_exclude_stop_sequences": True,
    "tgis_output_special_tokens": True,
}


def test_every_flag_has_a_variable_and_beats_it(monkeypatch):
    assert {*SETTINGS, "tensor_parallel_size"} == {field.name for field in fields(Options)}
    with monkeypatch.context() as alone:  # Several ranks cannot have a cache on disk.
        alone.setenv("FOREBAY_TENSOR_PARALLEL_SIZE", "2")
        assert app.parse_args(["serve", "model"])[1].arguments["options"].tensor_parallel_size == 2
    assert set(GRPC) == {field.name for field in fields(GrpcOptions)}
    own = {"model": "my model", "host": "::1", "port": 9, "served_model_name": "name"}
    for name, value in (own | SETTINGS | GRPC | {"system": "Be brief."}).items():
        monkeypatch.setenv(f"FOREBAY_{name.upper()}", " ".join(value) if isinstance(value, tuple) else str(value))
    groups = {"options": Options(**SETTINGS), "grpc": GrpcOptions(**GRPC)}
    assert app.parse_args(["serve"])[1].arguments == own | groups | {"model": ("my model",)}
    flagged = app.parse_args(["serve", "other", "--threads", "1"])[1].arguments
    assert (flagged["model"], flagged["options"]) == (("other",), Options(**SETTINGS | {"threads": 1}))
    chat = app.parse_args(["chat"])[1].arguments
    assert (chat["system"], chat["options"].threads) == ("Be brief.", 3)


def test_vllms_flags_for_tools_are_accepted():
    _, given, _ = app.parse_args(["serve", "model", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"])
    assert given.arguments["options"].tool_call_parser == "hermes"


def test_a_repository_set_up_by_variables(monkeypatch, tmp_path):
    (root := tmp_path / "my models").mkdir()
    given = {"model_repository": root, "model_control_mode": "explicit", "load_model": "*", "max_request_size": "8MiB"}
    for name, value in given.items():
        monkeypatch.setenv(f"FOREBAY_{name.upper()}", str(value))
    expected = RepositoryOptions(**given | {"model_repository": (root,), "load_model": ("*",)})
    assert app.parse_args(["serve"])[1].arguments == {"repository": expected}


def test_a_server_set_up_by_variables(tiny, tmp_path):
    (tmp_path / "parts.jinja").write_text("{{ messages[0].content | tojson }}")
    variables = {
        "MODEL": tiny,
        "MAX_MODEL_LEN": 64,
        "MEMORY": "1GiB",
        "THREADS": os.cpu_count() + 1,
        "CHAT_TEMPLATE": tmp_path / "parts.jinja",
        "CHAT_TEMPLATE_CONTENT_FORMAT": "openai",
        # Empty ones count as unset, and the rest are not flags of this command.
        "HOST": "",
        "MAX_QUEUED": "",
        "SYSTEM": "Be brief.",
        "PORT_8000_TCP": "tcp://service",
    }
    with serving(**{f"FOREBAY_{name}": value for name, value in variables.items()}) as server:
        assert server.address[0] == "127.0.0.1" and server.name == str(tiny)
        assert "Memory: 1,024 MiB" in server.log and "can run at once here" in server.log
        assert server.rendered() == '[{"type": "text", "text": "Hello"}]'
        assert server.chat(max_tokens=None, ignore_eos=True).usage.total_tokens == 64
        assert server.complete([5] * 60).usage.total_tokens == 64
        refused = server.http.post("/v1/completions", json={"prompt": [5] * 64})
        assert "maximum context length is 64" in refusal(refused)["message"]


def failure(*arguments, **variables):
    status, output, errors = forebay("serve", *arguments, **{"FOREBAY_PORT": 0} | variables)
    assert (status, output) == (1, "")
    assert errors.startswith("forebay: ") and errors.count("\n") == 1, errors
    return errors


def failure_in_process(folder, **options):
    """Return the message with which a server fails to start. The command prints that, as `failure` checks."""
    with pytest.raises(StartupError) as refused, InProcessServer(folder, real=True, **options):
        pass
    assert "\n" not in str(refused.value)
    return str(refused.value)


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("memory", "lots", "such as 4GiB"),
        ("memory", "900TiB", "Lower it"),
        ("memory", "150%", "Lower it"),
        ("memory", "100MiB", "MiB or more"),
        ("chat_template", Path("absent.jinja"), "path of a Jinja file"),
        ("revision", "v2", "Leave it out"),
        ("prefix_store_path", "/absent", "no folder"),
    ],
)
def test_a_bad_option_is_refused_by_its_flag(tiny, option, value, remedy):
    message = failure_in_process(tiny, **{option: value})
    assert f"--{option.replace('_', '-')}" in message and remedy in message


@pytest.mark.parametrize(
    ("flag", "value", "remedy"), [("--max-model-len", 99999, "has 32768 positions"), ("--host", "", "Give an address")]
)
def test_a_bad_flag_is_one_message(tiny, flag, value, remedy):
    message = failure(tiny, flag, value)
    assert flag in message and remedy in message


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [
        ("--max-model-len", 10**30, "must be from 1"),
        ("--threads", 0, "must be from 1"),
        ("--max-num-seqs", 10**12, "must be from 1"),
        ("--release-after", "nan", "at least 0"),
        ("--prompt-cache-size-mb", 0, "must be from 1"),
        ("--grpc-port", 65536, "must be from 0"),
        ("--tgis-max-new-tokens", 5, "Add --grpc-port"),
    ],
)
def test_a_flag_that_is_wrong_for_any_model_is_refused_when_parsed(flag, value, remedy):
    with pytest.raises(StartupError, match=f"^{flag} .*{remedy}"):
        app.parse_args(["serve", "model", flag, str(value)])


def test_flags_are_respelled_whole_and_not_inside_a_quoted_command():
    error = StartupError("Run `hf download m --revision r`, or give --revision, --revision-2 or --device cpu.")
    spellings = {"--revision": "revision", "--device": "device", "--device cpu": "KIND_CPU"}
    expected = "Run `hf download m --revision r`, or give revision, --revision-2 or KIND_CPU."
    assert respell_options(error, spellings) == expected


def test_a_port_in_use(server, tiny):
    assert "--port" in failure(tiny, "--port", server.address[1])


@pytest.mark.parametrize("model", ["/absent", "models/absent/deeper", "~absent/model", "/" + "a" * 300], ids=len)
def test_a_path_that_is_no_folder(model):
    with pytest.raises(StartupError, match="Give the folder"):
        locate(model, None)


def test_an_empty_model_name():
    assert "Give the folder" in failure("", HF_HUB_OFFLINE=1)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_folder_that_lacks_a_file(tiny, tmp_path, name):
    assert name in failure_in_process(shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(name)))


def test_chat_takes_no_flag_that_only_a_server_can_use(tiny):
    status, output, errors = forebay("chat", tiny, "--max-queued", 5)
    assert status != 0 and "--max-queued" in output + errors


def test_vllms_spellings_of_the_limit_on_images(tmp_path):
    settings = {"model": "m", "limit_mm_per_prompt": {"image": 4}}
    (tmp_path / "model.json").write_text(json.dumps(settings))
    assert read_model_json(tmp_path / "model.json").limit_mm_per_prompt == '{"image": 4}'
    assert read_model_tables({"m": settings}, tmp_path)["m"]["limit_mm_per_prompt"] == '{"image": 4}'
    for given in 4, "4", "image=4,video=0", '{"image": 4}', {"image": {"count": 4}, "audio": 0}:
        assert Options(limit_mm_per_prompt=given).max_images == 4
    for given in "four", "-1", "image=", "picture=4", {"image": 1.5}:
        with pytest.raises(StartupError, match="Write it as 4"):
            Options(limit_mm_per_prompt=given)
