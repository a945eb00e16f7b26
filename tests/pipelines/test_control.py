"""Loading and unloading, in each control mode."""

import asyncio
import json
import shutil
import threading
from contextlib import AsyncExitStack

import pytest

from forebay.api.app import Application, ServerConfig
from forebay.config.options import Options
from forebay.config.server_options import RepositoryOptions
from forebay.runtime.errors import ForebayError
from tests.support.repository import DECOUPLED, failure, ints, parameters, serving_repository
from tests.support.server import forebay, until

FLAGS = ["--model-control-mode", "explicit", "--load-model", "echo", "--memory", "900MiB"]
PROTOCOLS = pytest.mark.parametrize("protocol", ["http", "grpc"])


def constant(value):
    return f"def answer(self, request): return reply(Y=np.int32([{value}]))"


def fill(folder):
    folder.python("echo")
    folder.python("many", config=DECOUPLED)
    folder.python("pair", inputs="X:INT32:-1 B:INT32:-1")
    folder.python("floats", inputs="X:FP32:-1")


def states(triton):
    return {(row["name"], row.get("version")): row.get("state") for row in triton.http.get_model_repository_index()}


@PROTOCOLS
def test_an_ensemble_brings_its_members_and_takes_them_away(triton, protocol):
    client = getattr(triton, protocol)
    triton.folder.python("member", constant(5))
    triton.folder.ensemble("team", "echo X=X > Y=a", "member X=a > Y=Y")
    before = triton.memory("models")
    client.load_model("team")
    assert triton.infer("team", ints(0)).tolist() == [5] and triton.memory("models") > before + 1e7
    client.unload_model("member")
    assert not client.is_model_ready("team")
    client.load_model("team")
    client.unload_model("team", unload_dependents=True)
    until(lambda: states(triton)["member", "1"] == states(triton)["team", "1"] == "UNAVAILABLE")
    assert states(triton)["echo", "1"] == "READY" and triton.memory("models") < before + 1e7
    assert failure(triton.infer, "team", ints(0))[0] == "NOT_FOUND"
    assert failure(triton.infer, "team", ints(0), model_version="1")[0] == "UNAVAILABLE"
    client.unload_model("never heard of")


def test_loading_an_ensemble_reloads_the_members_that_have_changed(triton):
    triton.folder.ensemble("outer", "inner X=X > Y=Y")
    for value in (1, 2):
        triton.folder.python("inner", constant(value))
        triton.http.load_model("outer")
        assert triton.infer("outer", ints(0)).tolist() == [value]
    workers = set(triton.server.main_process.children())
    triton.http.load_model("outer")
    assert set(triton.server.main_process.children()) <= workers
    triton.http.load_model(
        "inner", config=json.dumps(triton.http.get_model_config("inner") | {"parameters": {"a": {}}})
    )
    triton.http.load_model("outer")
    assert "a" in triton.http.get_model_config("inner")["parameters"]
    for name in ("outer", "inner"):
        triton.http.unload_model(name)


def test_reloading_under_traffic_drops_nothing(triton):
    def client(model):
        while not stop.is_set():
            answers.append(triton.start(model, ints(0)).exception() or "fine")

    triton.folder.python("live", constant(0))
    triton.folder.ensemble("around", "live X=X > Y=a", "echo X=a > Y=Y")
    triton.http.load_model("around")
    stop, answers = threading.Event(), []
    threads = [threading.Thread(target=client, args=(model,)) for model in ("live", "around") * 2]
    for thread in threads:
        thread.start()
    try:
        for value in (1, 2):
            triton.folder.python("live", constant(value))
            triton.http.load_model("live")
            assert triton.infer("around", ints(0)).tolist() == [value]
            triton.folder.ensemble("around", f"live X=X > Y=a{value}", f"echo X=a{value} > Y=Y")
            triton.http.load_model("around")
        triton.folder.python("live", "def initialize(self, _): os._exit(1)")
        assert "exit status 1" in failure(triton.http.load_model, "live")[1]
        assert triton.infer("around", ints(0)).tolist() == [2]
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert set(answers) == {"fine"}
    with triton.folder.shut("live"):
        accepted = [triton.queue(model, ints(0)) for model in ("live", "live", *["around"] * 8)]
        triton.http.unload_model("around", unload_dependents=True)
        triton.http.unload_model("live")
        assert states(triton)["live", "1"] == "UNLOADING"
    assert [future.result().as_numpy("Y")[0] for future in accepted] == [2] * 10


@PROTOCOLS
def test_versions_and_a_config_in_the_call(triton, protocol):
    for version in (1, 2, 10, "03", "old"):
        triton.folder.python("versions", constant(version if isinstance(version, int) else -1), version=version)
    (client := getattr(triton, protocol)).load_model("versions")
    assert triton.http.get_model_metadata("versions")["versions"] == ["10"]
    config = triton.http.get_model_config("versions") | {"version_policy": {"specific": {"versions": [1, 2]}}}
    client.load_model("versions", config=json.dumps(config))
    assert [triton.infer("versions", ints(0), model_version=v)[0] for v in ("", "1", "2")] == [2, 1, 2]
    assert "--allow-model-upload" in failure(client.load_model, "new", config="{}", files={"file:1/model.py": b""})[1]
    client.unload_model("versions")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("batch_output { target_name: 'Y' }", "batch_output"),
        ("instance_group { kind: KIND_GPU gpus: 99 }", "--device cpu"),
        ('input { name: "S" data_type: TYPE_INT32 dims: [1] is_shape_tensor: true }', "input.is_shape_tensor"),
        (parameters(EXECUTION_ENV_PATH="env.tar.gz"), "EXECUTION_ENV_PATH"),
        (parameters(max_queue_size="many"), "max_queue_size"),
        ('name: "other"', "its folder is 'faulty'"),
        ('default_model_filename: "../../echo/1/model.py"', "not a file inside"),
        ("max_batchsize: 4", "max_batchsize"),
        ("instance_group { count: 200 }", "It needs at least"),
        ('model_warmup { batch_size: 2000000000 inputs { key: "X" value { dims: 1 zero_data: true } } }', "batch_size"),
    ],
)
def test_a_config_that_cannot_be_honoured_fails_by_name(triton, config, cause):
    triton.folder.python("faulty", config=config)
    assert cause in failure(triton.http.load_model, "faulty")[1]
    assert cause in next(row for row in triton.http.get_model_repository_index() if row["name"] == "faulty")["reason"]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (["echo X=b > Y=a", "pair X=a B=X > Y=b", "echo X=b > Y=Y"], "cycle"),
        (["echo X=X > Y=Y", "echo X=X > Y=Y"], "produced twice"),
        (["echo X=X > Y=Y", "echo X=X > Y=a"], "'a' is never used"),
        (["echo X=a > Y=Y"], "No step produces the tensor 'a'"),
        (["floats X=X > Y=Y"], "Make them agree"),
        (["pair X=X > Y=Y"], "maps nothing to its input 'B'"),
        (["echo X=X > Z=Y"], "no output 'Z'"),
        (["many X=X > Y=a", "many X=X > Y=b", "pair X=a B=b > Y=Y"], "different decoupled"),
        (["absent X=X > Y=Y"], "no folder named 'absent'"),
        (["broken X=X > Y=Y"], "contains itself"),
    ],
)
def test_an_ensemble_is_checked_at_load(triton, steps, cause):
    triton.folder.ensemble("broken", *steps)
    status, message = failure(triton.http.load_model, "broken")
    assert status == "400" and cause in message


def test_a_model_that_outgrows_the_budget_while_loading_is_refused_with_the_figures(triton):
    triton.folder.python(
        "huge", "def initialize(self, _): self.kept = [time.sleep(0.01) or np.ones(1 << 20) for _ in range(200)]"
    )
    before = triton.memory("models")
    status, message = failure(triton.http.load_model, "huge")
    assert status == "503" and "MiB is left" in message and "--memory" in message
    assert triton.memory("models") < before + 1e7 and triton.infer("echo", ints(1)).tolist() == [1]


def test_polling_follows_the_folders(folder):
    def answer():
        return not (future := triton.start("team", ints(0))).exception() and future.result().as_numpy("Y")[0]

    folder.ensemble("team", "member X=X > Y=Y")
    flags = ["--model-control-mode", "poll", "--repository-poll-secs", 0.05, "--keep-going"]
    with serving_repository(folder, *flags) as triton:
        assert not triton.http.is_server_ready()
        for version in (1, 2):
            folder.python(".staged", constant(version), version=version)
            shutil.copytree(folder.root / ".staged", folder.root / ".next")
            shutil.rmtree(folder.root / "member", ignore_errors=True)
            (folder.root / ".next").rename(folder.root / "member")
            until(lambda version=version: answer() == version)
        until(triton.http.is_server_ready)
        shutil.rmtree(folder.root / "member")
        until(lambda: not answer())


def test_a_model_that_fails_to_load_stops_the_start(folder):
    folder.python("faulty", config="batch_output { target_name: 'Y' }")
    status, _, errors = forebay("serve", "--port", 0, "--model-repository", folder.root)
    assert status == 1 and "batch_output" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("options", "repository", "cause"),
    [
        ({}, {"load_model": ("echo",)}, "--model-control-mode explicit"),
        ({"max_model_len": 9}, {}, "is for MODEL"),
        ({"memory": "200MiB"}, {}, "Set --memory"),
        ({"memory": "90%"}, {"rate_limit_resource": ("card",)}, "NAME:COUNT"),
    ],
)
def test_options_that_stop_the_start(folder, options, repository, cause):
    async def start():
        given = RepositoryOptions(model_repository=(folder.root,), **repository)
        async with AsyncExitStack() as stack:
            await Application.open(ServerConfig((), Options(**options), given), stack)

    folder.python("echo")
    with pytest.raises(ForebayError, match=cause):
        asyncio.run(start())
