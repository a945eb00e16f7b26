"""The pytorch backend, against torch itself. A worker takes seconds to import torch, so most run in this process."""

import json
import sys

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from forebay.pipelines.config import as_dict, prepare
from forebay.pipelines.tensors import DTYPES, from_array
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.connection import WorkerError
from forebay.pipelines.workers.child.torch_model import TorchModel
from tests.support.repository import parameters, ports, serving_repository

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
A = np.array([5, 7], np.float32)
B = np.array([1, 2], np.float32)
CLASS_FILE = """
import torch
from torch.nn import Linear

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(2, 2)
        self.dropout = torch.nn.Dropout(0.9)

    def forward(self, x):
        return self.dropout(self.layer(x))
"""


class Arithmetic(torch.nn.Module):
    def forward(self, a, b, scale: float = 1.0):
        total = (a + b) * scale
        return a.sub_(b), total


class FromDictionary(torch.nn.Module):
    def forward(self, given: dict[str, torch.Tensor]):
        return given["a"] - given["b"], given["a"] + given["b"]


class Words(torch.nn.Module):
    def forward(self, words: list[str], x):
        return [word + "!" for word in words], x * 2


@pytest.fixture
def load(tmp_path, monkeypatch):
    for setter in ("set_num_threads", "set_num_interop_threads"):
        monkeypatch.setattr(torch, setter, lambda count: None)
    monkeypatch.setattr(sys, "path", [*sys.path])  # Importing a model.py changes these two.
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)

    def load(module, inputs, outputs, more="", device="cpu"):
        if module:
            torch.jit.script(module).save(tmp_path / "model.pt")
        text = f'backend: "pytorch" {ports("input", inputs)} {ports("output", outputs)} {more}'
        config = text_format.Parse(text, ModelConfig())
        prepare(config, "m", tmp_path, "cpu")
        model = TorchModel(tmp_path / config.default_model_filename, json.dumps(as_dict(config)), 1, device)

        def run(**arrays):
            given = {name: from_array(array.copy()) for name, array in arrays.items()}
            work = wire.Work(0, "", given, [entry.name for entry in config.output], {})
            [response] = model.execute([work], lambda: None)
            return [tensor.array().tolist() for tensor in response.outputs.values()]

        return run

    return load


def floats(*names):
    return " ".join(f"{name}:FP32:2" for name in names)


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (Arithmetic, {"b": B, "a": A}),
        (Arithmetic, {"INPUT__1": B, "INPUT__0": A}),
        (Arithmetic, {"z": A, "y": B}),
        (Arithmetic, {"INPUT__1": A, "b": B}),
        (FromDictionary, {"b": B, "a": A}),
    ],
)
def test_inputs_go_by_name_or_index_or_order(load, module, inputs):
    assert load(module(), floats(*inputs), floats("minus", "plus"))(**inputs) == [[4, 5], [6, 9]]


def test_outputs_go_by_index(load):
    tuning = parameters(INFERENCE_MODE="false", DISABLE_OPTIMIZED_EXECUTION="True", ENABLE_WEIGHT_SHARING="true")
    assert load(Arithmetic(), floats("a", "b"), floats("OUTPUT__1"), tuning)(a=A, b=B) == [[6, 9]]


def test_strings_and_bfloat16(load):
    run = load(Words(), "words:STRING:-1 x:BF16:2", "W:STRING:-1 Y:BF16:2")
    assert run(words=np.array(["é", ""], object), x=A.astype(DTYPES["BF16"])) == [["é!".encode(), b"!"], [10, 14]]


def test_a_class_and_its_weights(load, tmp_path):
    layer = torch.nn.Linear(2, 2)
    (tmp_path / "model.py").write_text(CLASS_FILE)
    torch.save(layer.state_dict(prefix="layer."), tmp_path / "model.pt")
    assert load(None, floats("X"), floats("Y"), 'runtime: "model.py"')(X=A) == [layer(torch.tensor(A)).tolist()]
    with pytest.raises(WorkerError, match=r"torch\.jit\.save"):
        load(None, floats("X"), floats("Y"))


@pytest.mark.parametrize(
    ("inputs", "outputs", "device", "cause"),
    [
        (floats("a"), floats("Y"), "cpu", r"takes \(a, b, scale\)"),
        (floats("X__0", "X__5"), floats("Y"), "cpu", r"takes \(a, b, scale\)"),
        (floats("a", "b"), floats("Y__2"), "cpu", "no tensor or List"),
        (floats("a", "b"), "Y:INT32:2", "cpu", "is float32, but the config has TYPE_INT32"),
        (floats("a", "b"), floats("Y"), "cuda:0", "--device cpu"),
    ],
)
def test_a_config_that_does_not_fit(load, monkeypatch, inputs, outputs, device, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(WorkerError, match=cause):
        load(Arithmetic(), inputs, outputs, device=device)(a=A, b=B)


def test_a_traced_model_for_a_gpu_batches_on_the_cpu(folder):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    config = 'platform: "pytorch_libtorch" max_batch_size: 3 instance_group { kind: KIND_GPU }'
    config += "dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    folder.write("net/config.pbtxt", config + ports("input", "X:FP32:3") + ports("output", "Y:FP32:2"))
    (folder.root / "net/1").mkdir()
    torch.jit.trace(module, torch.zeros(1, 3)).save(folder.root / "net/1/model.pt")
    with serving_repository(folder, "--device", "cpu") as triton:
        inputs = [torch.randn(rows, 3) for rows in (1, 2)]
        for x, future in [(x, triton.queue("net", x.numpy())) for x in inputs]:
            np.testing.assert_allclose(future.result().as_numpy("Y"), module(x).detach(), atol=1e-6)
