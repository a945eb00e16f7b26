"""A config's problems and devices, and model.json. GPUs are mocks, since no test machine has one."""

import json
from types import SimpleNamespace

import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from forebay.pipelines.config import as_dict, find_problems, instances
from forebay.pipelines.model_json import ModelJson, read_model_json
from forebay.pipelines.problems import LoadProblems
from forebay.pipelines.workers.child.connection import WorkerError
from forebay.pipelines.workers.child.onnx_model import OnnxModel
from tests.support.repository import parameters, ports


@pytest.fixture
def read(monkeypatch, tmp_path):
    def read(text, device="auto", gpus=0, **more):
        monkeypatch.setattr(instances, "gpu_count", lambda: gpus)
        config = text_format.Parse(text, ModelConfig())
        return config, find_problems(config, "m", tmp_path, device, **more)

    return read


def accelerator(name, **given):
    entries = "".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in given.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "{name}" {entries} }} }} }}'


@pytest.mark.parametrize(
    ("backend", "group", "device", "gpus", "kind", "placed"),
    [
        ("python", "", "auto", 0, "KIND_CPU", []),
        ("python", "", "auto", 2, "KIND_GPU", [0, 1]),
        ("python", "", "cuda:1", 2, "KIND_GPU", [1]),
        ("python", "", "cpu", 2, "KIND_CPU", []),
        ("python", "gpus: 3", "auto", 2, "KIND_CPU", []),
        ("python", "kind: KIND_GPU gpus: 0", "cuda:1", 2, "KIND_GPU", [0]),
        ("python", "kind: KIND_GPU gpus: [0, 5]", "cpu", 0, "KIND_CPU", []),
        ("python", "kind: KIND_CPU", "cuda", 2, "KIND_CPU", []),
        ("python", "kind: KIND_MODEL", "auto", 2, "KIND_MODEL", []),
        ("onnxruntime", "", "auto", 2, "KIND_CPU", []),
        ("vllm", "kind: KIND_GPU", "auto", 2, "KIND_GPU", [0]),
        ("vllm", "kind: KIND_GPU gpus: [0, 1]", "cpu", 0, "KIND_CPU", []),
        ("vllm", "", "auto", 2, "KIND_MODEL", []),
    ],
)
def test_where_a_group_runs(read, backend, group, device, gpus, kind, placed):
    config, problems = read(f'backend: "{backend}" instance_group {{ {group} }}', device, gpus)
    [shown] = as_dict(config)["instance_group"]
    assert (problems, shown["kind"], shown["gpus"]) == ([], kind, placed)
    assert read(str(config), device, gpus) == (config, [])


@pytest.mark.parametrize(
    ("backend", "group", "device", "gpus", "cause"),
    [
        ("python", "kind: KIND_GPU", "auto", 0, "has no GPU"),
        ("vllm", "kind: KIND_GPU", "auto", 0, "has no GPU"),
        ("python", "", "cuda", 0, "--device is cuda"),
        ("python", "kind: KIND_GPU gpus: 2", "auto", 2, "no GPU 2"),
        ("onnxruntime", "kind: KIND_GPU", "auto", 2, "onnxruntime-gpu"),
    ],
)
def test_a_gpu_that_cannot_be_used_names_the_flag(read, backend, group, device, gpus, cause):
    _, [problem] = read(f'backend: "{backend}" instance_group {{ {group} }}', device, gpus)
    assert cause in problem and "--device cpu" in problem


def test_leaving_a_gpu_unused_is_logged(read, monkeypatch):
    warnings = []
    monkeypatch.setattr(instances.log, "warning", lambda text, *values: warnings.append(text % values))
    read('backend: "onnxruntime"', gpus=0)
    read('backend: "onnxruntime"', gpus=1)
    [warning] = warnings
    assert "runs on the CPU" in warning and "onnxruntime-gpu" in warning


def test_every_problem_is_found_at_once(read):
    text = 'name: "other" backend: "onnxruntime" max_batch_size: 2 dynamic_batching { preferred_batch_size: 3 }'
    text += ports("input", "X:FP32:0") + "instance_group { kind: KIND_GPU passive: true }"
    text += parameters(max_queue_size="many", enable_mem_arena="perhaps", execution_mode=2)
    text += accelerator("tensorrt", precision_mode="FP16")
    causes = "other passive KIND_GPU 'X' preferred max_queue_size execution_mode mem_arena FP16"
    assert all(cause in problem for cause, problem in zip(causes.split(), read(text)[1], strict=True))


def test_what_a_model_may_add_is_missed_only_once_it_has_had_the_chance(read):
    text = 'backend: "onnxruntime" input { name: "X" } dynamic_batching { preferred_batch_size: 4 }'
    assert (len(read(text)[1]), len(read(text, completed=True)[1])) == (0, 2)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ('platform: "tensorrt_plan"', "ONNX file"),
        ('backend: "tensorflow"', "tf2onnx"),
        ('platform: "tensorflow_savedmodel"', "tf2onnx"),
        ('backend: "pytorch" platform: "torch_aoti"', "torch.jit.save"),
        ('backend: "my_own"', "model.py"),
    ],
)
def test_another_backend_is_told_how_to_convert(read, text, remedy):
    _, [problem] = read(text)
    assert remedy in problem


def test_onnx_asks_for_its_gpu_and_never_falls_back(read, monkeypatch, tmp_path):
    asked = []
    started = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def session(path, options, providers):
        asked.append(providers[0])
        return SimpleNamespace(
            get_providers=lambda: started,
            disable_fallback=lambda: asked.append("no fallback"),
            get_inputs=list,
            get_outputs=list,
        )

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    config, _ = read(
        'backend: "onnxruntime"'
        + parameters(cudnn_conv_algo_search=1)
        + accelerator("cuda", use_tf32=0, enable_cuda_graph=1)
    )
    OnnxModel(tmp_path, json.dumps(as_dict(config)), 1, "cuda:2", 4)
    [(provider, options), fallback] = asked
    assert (provider, fallback) == ("CUDAExecutionProvider", "no fallback")
    assert options.items() >= {"device_id": "2", "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}.items()
    assert "enable_cuda_graph" not in options
    started.remove("CUDAExecutionProvider")
    with pytest.raises(WorkerError, match="--device cpu"):
        OnnxModel(tmp_path, json.dumps(as_dict(config)), 1, "cuda:2", 4)


def test_model_json_takes_what_cannot_change_an_answer(tmp_path):
    harmless = {"trust_remote_code": True, "max_num_batched_tokens": 1024, "disable_log_stats": "true", "seed": 0}
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"model": "m", "max_model_len": "512", "tokenizer": None} | harmless))
    assert read_model_json(path) == ModelJson("m", max_model_len=512)
    harmful = {"seed": 7, "quantization": "fp8", "rope_scaling": {"factor": 2}, "dtype": "int4"}
    path.write_text(json.dumps({"model": "m"} | harmless | harmful))
    with pytest.raises(LoadProblems) as refusal:
        read_model_json(path)
    assert all(key in problem for key, problem in zip(harmful, refusal.value.problems, strict=True))
