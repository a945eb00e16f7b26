"""Model repositories written for a test, and Triton's own clients for a server that has one."""

import asyncio
import json
import queue
import textwrap
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from forebay.config.server_options import RepositoryOptions
from forebay.memory.ledger import Ledger
from forebay.pipelines.repository.manager import Repository
from tests.support.server import PATIENCE, serving, until

DECOUPLED = "model_transaction_policy { decoupled: true }"
PRELUDE = """
import asyncio, json, os, threading, time
from pathlib import Path
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
HOME = Path(__file__).parents[1]

def get(request, name="X"):
    return (tensor := pb.get_input_tensor_by_name(request, name)) and tensor.as_numpy()

def reply(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def note(entry):
    with open(HOME.parent / f".{HOME.name}.log", "a") as log:
        print(json.dumps(entry), file=log)

def gate():
    while (HOME.parent / f".{HOME.name}.shut").exists():
        time.sleep(0.002)

class Usual:
    def execute(self, requests):
        note([request.request_id() for request in requests])
        gate()
        return [self.answer(request) for request in requests]

    def answer(self, request):
        return reply(Y=get(request))

class TritonPythonModel(Usual):
"""


def ports(side, given):
    """From "NAME:TYPE:DIMS", with ? after an optional name."""
    lines = []
    for name, kind, dims in (port.split(":") for port in given.split()):
        optional = "optional: true" * name.endswith("?")
        lines.append(f'{side} {{ name: "{name.rstrip("?")}" data_type: TYPE_{kind} dims: [{dims}] {optional} }}\n')
    return "".join(lines)


def parameters(**given):
    return "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in given.items())


class Folder:
    """By default a Python model echoes X as Y, notes the ids in each batch, and waits while it is shut."""

    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def python(self, name, body="pass", config="", inputs="X:INT32:-1", outputs="Y:INT32:-1", version=1):
        self.write(f"{name}/{version}/model.py", PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
        self.write(
            f"{name}/config.pbtxt", f'backend: "python"\n{ports("input", inputs)}{ports("output", outputs)}{config}'
        )

    def ensemble(self, name, *steps, config="", inputs="X:INT32:-1", outputs="Y:INT32:-1", scheduling=""):
        """A step is "MODEL OWN=NAME ... > OWN=NAME ..."."""
        for step in steps:
            (model, *takes), gives = (side.split() for side in step.split(">"))
            scheduling += f'\nstep {{ model_name: "{model}" model_version: -1'
            for side, pairs in (("input", takes), ("output", gives)):
                for pair in pairs:
                    scheduling += ' {}_map {{ key: "{}" value: "{}" }}'.format(side, *pair.split("="))
            scheduling += " }"
        head = f'platform: "ensemble"\n{ports("input", inputs)}{ports("output", outputs)}{config}'
        self.write(f"{name}/config.pbtxt", f"{head}\nensemble_scheduling {{ {scheduling} }}")

    def notes(self, name):
        log = self.root / f".{name}.log"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    @contextmanager
    def shut(self, name):
        (self.root / f".{name}.log").unlink(missing_ok=True)
        (gate := self.root / f".{name}.shut").touch()
        try:
            yield
        finally:
            gate.unlink()


def ints(*values):
    return np.array(values, np.int32)


def tensors(protocol, arrays, **how):
    inputs = [protocol.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    return [tensor.set_data_from_numpy(array, **how) for tensor, array in zip(inputs, arrays.values(), strict=True)]


def failure(call, *arguments, **more):
    """The status and the message."""
    try:
        call(*arguments, **more)
    except InferenceServerException as error:
        return str(error.status()).removeprefix("StatusCode."), error.message()
    raise AssertionError("It did not fail.")


class Triton:
    def __init__(self, server, folder):
        self.server, self.folder, self.web = server, folder, server.http
        self.grpc = tritonclient.grpc.InferenceServerClient(server.grpc_address)
        self.http = tritonclient.http.InferenceServerClient(server.url.removeprefix("http://"), concurrency=4)

    def infer(self, model, x, **more):
        return self.start(model, x, **more).result(PATIENCE).as_numpy("Y")

    def start(self, model, x, **more):
        """Over gRPC. `x` is the input X, or all of them by name."""
        future, inputs = Future(), tensors(tritonclient.grpc, x if isinstance(x, dict) else {"X": x})
        future.call = self.grpc.async_infer(
            model,
            inputs,
            lambda result, error: future.set_exception(error) if error else future.set_result(result),
            **more,
        )
        return future

    def queue(self, model, x, **more):
        """Returns once the model has the request."""
        before = sum(map(self.load(model).get, ("queued", "in_flight")))
        future = self.start(model, x, **more)
        until(lambda: sum(map(self.load(model).get, ("queued", "in_flight"))) > before or future.done())
        return future

    @contextmanager
    def stream(self, **more):
        """Gives a function that waits for the next result or error."""
        results = queue.SimpleQueue()
        self.grpc.start_stream(lambda result, error: results.put(error or result), **more)
        try:
            yield lambda: results.get(timeout=PATIENCE)
        finally:
            self.grpc.stop_stream(cancel_requests=True)

    def send(self, model, x, **more):
        self.grpc.async_stream_infer(model, tensors(tritonclient.grpc, x if isinstance(x, dict) else {"X": x}), **more)

    def all_responses(self, model, x, output="Y"):
        with self.stream() as take:
            self.send(model, x, enable_empty_final_response=True)
            answers, final = [], False
            while not final:
                if isinstance(result := take(), Exception):
                    raise result
                final = result.get_response().parameters["triton_final_response"].bool_param
                answers += [] if (array := result.as_numpy(output)) is None else [array.tolist()]
            return answers

    def load(self, model):
        return self.web.get(f"/v2/models/{model}/limits").json()["load"]

    def put(self, path, **body):
        response = self.web.put(f"/v2/{path}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def memory(self, account):
        return self.server.metric("forebay:repository_bytes", account=account)

    def wait_until_idle(self):
        until(lambda: not self.memory("inputs") and not self.memory("tensors"))


@contextmanager
def serving_repository(folder, *flags, **variables):
    with serving("--model-repository", folder.root, "--grpc-port", 0, *flags, **variables) as server:
        triton = Triton(server, folder)
        with triton.grpc, triton.http:
            yield triton


@contextmanager
def repository_in_process(folder, replicated=False):
    """Gives an event loop's runner, and a repository on that loop with real workers and no server."""

    async def start():
        plan = SimpleNamespace(fixed={"repository": 2 << 30})
        registry = SimpleNamespace(plan=plan, ledger=Ledger({}, 0, None), listed=[])
        options = RepositoryOptions(model_repository=(folder.root,), model_control_mode="explicit", load_model=("*",))
        await (repository := Repository(options, registry, 2, "auto", replicated)).start()
        return repository

    with asyncio.Runner() as runner:
        yield runner, (repository := runner.run(start()))
        runner.run(repository.close())
