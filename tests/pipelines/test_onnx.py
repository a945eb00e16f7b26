"""ONNX models, against NumPy."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.repository import failure, parameters

FLAGS = ["--model-control-mode", "explicit", "--load-model", "*", "--threads", 6]
WEIGHTS = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def save(folder, name, node, kind, takes, gives, config=None):
    ports = ([helper.make_tensor_value_info(port, kind, shape)] for port, shape in (("X", takes), ("Y", gives)))
    graph = helper.make_graph([node], name, *ports, [numpy_helper.from_array(WEIGHTS, "W")] * ("W" in node.input))
    (folder.root / name / "1").mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder.root / name / "1/model.onnx")
    if config is not None:
        folder.write(f"{name}/config.pbtxt", config)


def linear(folder, name, config=None):
    save(folder, name, helper.make_node("MatMul", ["X", "W"], ["Y"]), TensorProto.FLOAT, ["N", 3], ["N", 2], config)


def fill(folder):
    linear(folder, "bare")
    waits = "max_batch_size: 6 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    linear(folder, "joins", f'platform: "onnxruntime_onnx" {waits}')
    save(folder, "words", helper.make_node("Identity", ["X"], ["Y"]), TensorProto.STRING, ["N"], ["N"])


def test_a_file_alone_is_a_model(triton):
    config = triton.http.get_model_config("bare")
    assert (config["max_batch_size"], config["input"][0]["dims"], "dynamic_batching" in config) == (4, [3], True)
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.testing.assert_allclose(triton.infer("bare", x), x @ WEIGHTS, rtol=1e-5)


def test_requests_share_a_run_and_get_their_own_rows(triton):
    inputs = [np.full((rows, 3), rows, np.float32) for rows in (1, 2, 3)]
    for x, future in [(x, triton.queue("joins", x)) for x in inputs]:
        np.testing.assert_allclose(future.result().as_numpy("Y"), x @ WEIGHTS, rtol=1e-5)
    assert triton.http.get_inference_statistics("joins")["model_stats"][0]["execution_count"] == 1


def test_strings_and_a_batch_of_scalars(triton):
    words = np.array([["é".encode()], [b""]], object)
    assert triton.infer("words", words).tolist() == words.tolist()
    assert failure(triton.infer, "words", np.array([[b"\xff"]], object))[0] == "INVALID_ARGUMENT"


def test_the_cores_are_divided_unless_a_config_says_otherwise(triton):
    before = triton.server.main_process.children()
    linear(triton.folder, "greedy", parameters(intra_op_thread_count=6, inter_op_thread_count=0, execution_mode=0))
    triton.http.load_model("greedy")
    [greedy] = set(triton.server.main_process.children()) - set(before)
    assert {worker.num_threads() for worker in before} == {greedy.num_threads() - 4}


def test_tuning_leaves_the_answer_as_it_was(triton):
    shrinks = {"memory.enable_memory_arena_shrinkage": "cpu:0;gpu:0"}
    tuning = parameters(execution_mode=1, enable_mem_pattern=0, cudnn_conv_algo_search=1, owner="us", **shrinks)
    linear(triton.folder, "tuned", tuning + "optimization { cuda { graphs: true } priority: PRIORITY_MAX }")
    triton.http.load_model("tuned")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert np.array_equal(triton.infer("tuned", x), triton.infer("bare", x))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('input { name: "X" data_type: TYPE_INT32 dims: [-1, 3] }', "is TYPE_FP32 [-1, 3]"),
        ('max_batch_size: 2 input { name: "X" data_type: TYPE_FP32 dims: [4] }', "is TYPE_FP32 [-1, 3]"),
        ('output { name: "Z" data_type: TYPE_FP32 dims: [2] }', "no output 'Z'"),
        ('input { name: "X" data_type: TYPE_FP32 dims: [-1, 3] allow_ragged_batch: true }', "allow_ragged_batch"),
        (parameters(execution_mode=2), "execution_mode"),
        ('optimization { execution_accelerators { cpu_execution_accelerator { name: "openvino" } } }', "accelerators"),
    ],
)
def test_a_config_that_does_not_fit(triton, config, cause):
    linear(triton.folder, "faulty", config)
    assert cause in failure(triton.http.load_model, "faulty")[1]


def test_a_file_that_is_not_onnx(triton):
    triton.folder.write("text/1/model.onnx", "version 1 of a pointer to a large file")
    assert "ONNX Runtime cannot read" in failure(triton.http.load_model, "text")[1]
