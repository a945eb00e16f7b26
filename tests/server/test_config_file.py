"""What the command line and a --config file list, as people type them. No server starts."""

import json
from pathlib import Path

import pytest

from forebay.cli import app
from forebay.cli.config_file import FLAG_TYPES
from forebay.cli.help import GROUPS, MAIN
from forebay.config.catalog import check_names, list_models
from forebay.config.options import Options, flag
from forebay.runtime.errors import StartupError
from forebay.serving.shared_options import fit_shared_options
from tests.support.fake_model import CONFIG, EMBEDDER_CONFIG
from tests.support.server import plan, run_in_process

FILE = """\
port = 9000
max_model_len = 256

[models.chat]
model = "./small"
aliases = ["gpt-4o"]
chat_template = "own.jinja"
lora_modules = ["sql=adapters/sql", "far=team/adapter"]
max_model_len = 128

[models."team/embedder-1.5"]
on_demand = true
"""


def parsed(*arguments):
    given = app.parse_args(["serve", *map(str, arguments)], exit_on_error=False)[1].arguments
    tables = given["file"].models if "file" in given else {}
    models = list_models(
        given.get("model", ()), given.get("served_model_name"), tables, given.get("options", Options())
    )
    return given, models


@pytest.fixture
def file(tmp_path):
    (tmp_path / "adapters/sql").mkdir(parents=True)
    return tmp_path / "forebay.toml"


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").rstrip().encode(),
        FILE.replace("_", "-").encode(),
        FILE.replace("9000", '"9000"').replace("128", '"128"').replace("true", '"true"').encode(),
        FILE.replace("max_model_len", "--max-model-len").replace('["gpt-4o"]', '"gpt-4o"').encode(),
        FILE.replace('["sql=adapters/sql", "far=team/adapter"]', '{sql="adapters/sql", far="team/adapter"}').encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "dashes", "quoted", "as flags", "adapters by name"],
)
def test_a_file_lists_the_same_models_however_it_is_saved(file, content):
    file.write_bytes(content)
    given, (chat, embedder) = parsed("--config", file)
    assert given["port"] == 9000
    assert (chat.names, chat.source) == (("chat", "gpt-4o", "sql", "far"), str(file.parent / "small"))
    loras = f"sql={file.parent}/adapters/sql", "far=team/adapter"
    assert chat.options == Options(max_model_len=128, chat_template=file.parent / "own.jinja", lora_modules=loras)
    assert (embedder.name, embedder.source) == ("team/embedder-1.5", "team/embedder-1.5")
    assert (chat.on_demand, embedder.on_demand, embedder.options) == (False, True, Options(max_model_len=256))


def test_a_table_beats_a_flag_which_beats_a_variable_which_beats_the_top_of_the_file(file, monkeypatch):
    file.write_text(f'host = "::1"\nthreads = 3\ndtype = "float32"\n{FILE}quantize = "int8"')
    monkeypatch.setenv("FOREBAY_CONFIG", str(file))
    monkeypatch.setenv("FOREBAY_PORT", "9001")
    monkeypatch.setenv("FOREBAY_THREADS", "2")
    given, models = parsed("one", "other", "--port", 8000, "--max-model-len", 64)
    assert (given["host"], given["port"], given["options"].threads) == ("::1", 8000, 2)
    lengths = {model.name: model.options.max_model_len for model in models}
    assert lengths == {"one": 64, "other": 64, "chat": 128, "team/embedder-1.5": 64}
    assert [model.options.dtype for model in models] == ["float32", "float32", "float32", "auto"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.a]\nmax_model_length = 5", "'a'.*'max_model_length' is unknown. Did you mean max_model_len"),
        ('memroy = "1GiB"', "Did you mean memory"),
        ("[models.a]\nthreads = 1\n[models.a]", "line 3.*rename one"),
        ("[models.a]\nmax_queued = 1\nmax-queued = 2", "max_queued is set twice"),
        ('[models.a]\naliases = ["b"]\n[models.b]', "'b' is given to both 'a' and 'b'"),
        ('[models.a]\nlora_modules = "b=x"\n[models.b]', "'b' is given to both"),
        ('[models.a]\naliases = [""]', "cannot name a model"),
        ("[models.qwen2.5]", r'Write \[models."qwen2.5"\]'),
        ("[models.team/model]", "needs quotes"),
        ('[[models]]\nname = "a"', r"\[models.NAME\]"),
        ('[model.a]\nmodel = "b"', r"\[models.NAME\]"),
        ("[models.a]\nport = 1", "above the first table"),
        ("on_demand = true", "for one model"),
        ('[models.a]\non_demand = "yes"', "on_demand has the wrong type"),
        ('[models.a]\nquantize = "q4"', "one of 'none', 'int8', 'int4'"),
        ("[models.a]\nthreads = 0", "'a', threads is 0, but must be from 1"),
        ("memory = 4GiB", "line 1.*quotes"),
        ('[models.a]\nmodel = "C:\\models"', "forward slashes"),
    ],
)
def test_a_mistake_in_a_file_is_named(file, text, cause):
    file.write_text(text)
    with pytest.raises(StartupError, match=cause):
        check_names(parsed("--config", file)[1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a b a", "'a' is listed twice"),
        ("a b --served-model-name c", "--served-model-name is for one"),
        ("a b --revision v2", "--revision is for one"),
        ("models.toml", "--config models.toml"),
        ("--config /absent.toml", "Cannot read /absent.toml"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, cause):
    with pytest.raises(StartupError, match=cause):
        parsed(*arguments.split())


def test_a_second_key_after_one_flag_is_not_taken_for_a_model(monkeypatch):
    words = ["serve", "./model", "--api-key", "first", "second-secret"]
    monkeypatch.setattr("sys.argv", ["forebay", *words])
    with pytest.raises(StartupError, match="--api-key takes one value") as refused:
        run_in_process(*words)
    assert "second-secret" not in str(refused.value)


def test_every_flag_is_a_key_and_has_a_place_in_the_help(capsys):
    arguments = app["serve"].assemble_argument_collection(default_parameter=app.default_parameter)
    flags = {argument.name for argument in arguments if not argument.children}
    assert flags == {"--config", *map(flag, FLAG_TYPES)}
    assert flags == {"--model", *map(flag, MAIN), *(flag(name) for names in GROUPS.values() for name in names)}
    app.help_print(["serve"])
    first, _, rest = capsys.readouterr().out.partition("─ Model ─")
    assert "--memory" in first and "--tls-cert" not in first and "--tls-cert" in rest


@pytest.fixture
def folders(tmp_path):
    quantized = CONFIG | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
    for name, config in {"chat": CONFIG, "quantized": quantized, "embedder": EMBEDDER_CONFIG}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return tmp_path


def fitted(folders, names, **shared):
    server = Options(**shared)
    specs = list_models([str(folders / name) for name in names.split()], None, {}, server)
    return [spec.options for spec in fit_shared_options(specs, server)]


def test_a_flag_goes_to_the_models_that_it_fits(folders):
    for_chat = {"max_model_len": 4096, "kv_cache_dir": Path("kv"), "lora_modules": ("a=b",), "max_lora_rank": 8}
    chat, embedder = fitted(folders, "chat embedder", memory="3GiB", quantize="int8", **for_chat)
    assert (chat, embedder) == (Options(quantize="int8", **for_chat), Options(quantize="int8"))
    assert fitted(folders, "chat quantized", quantize="int8") == [Options(quantize="int8"), Options()]
    assert fitted(folders, "chat embedder", max_model_len=32) == [Options(max_model_len=32)] * 2
    with pytest.raises(StartupError, match="--lora-modules could be for"):
        fitted(folders, "chat quantized", lora_modules=("a=b",))


def test_a_flag_that_fits_no_model_is_refused(folders):
    with pytest.raises(StartupError, match="--max-model-len is 99999"):
        plan(folders / "chat", folders / "embedder", "--max-model-len", 99999)


def test_the_plan_has_every_model(folders):
    text = 'memory = "3GiB"\nport = 1\n[models.chat]\n[models.embedder]\n[models.quantized]\non_demand = true'
    (folders / "forebay.toml").write_text(text)
    output = plan("--config", folders / "forebay.toml")
    assert output.startswith("Memory: 3,072 MiB")
    assert [line for line in output.splitlines() if line.startswith("Model ")] == [
        "Model chat",
        "Model embedder",
        "Model quantized, on demand",
    ]
