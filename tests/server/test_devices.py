"""Choosing a device and a back end, and servers on the PyTorch one."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu.shapes import SHAPES
from forebay.backends import choice
from forebay.backends.cpu.loader import CpuLoader
from forebay.backends.loading import BackendConfig
from forebay.config.options import Placement
from forebay.runtime.errors import StartupError
from tests.support.in_process import InProcessServer
from tests.support.repository import Folder, failure, serving_repository
from tests.support.server import plan

pytest.importorskip("triton")
STAND_IN = Path(__file__).parents[1] / "support/stand_in"
ASKS = [{"temperature": 0}, {"temperature": 0.8, "seed": 1, "top_p": 0.9}, {"temperature": 1, "seed": 2, "top_k": 5}]


def choose(folder, **options):
    return choice.choose(choice.open_model(folder), None, BackendConfig(Placement(**options), 1, 4, 1 << 28))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda"}, "PyTorch .* or use --device cpu"),
        ({"gpu_memory": "50%"}, "PyTorch .* or use --device cpu"),
        ({"device": "gpu"}, "must be auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:1", "backend": "cpu"}, "--backend cpu cannot run on cuda:1"),
        ({"device": "cpu", "gpu_memory": "1GiB"}, "--gpu-memory is for a GPU"),
        ({"gpu_memory": "half"}, "--gpu-memory: .* percentage"),
        ({"gpu_memory": "0.9"}, "under 1 MiB. Write it as"),
        ({"device": "cuda", "kv_cache_dtype": "int8"}, "--kv-cache-dtype int8 is only for the CPU.* use --device cpu"),
        ({"device": "cuda", "release_after": 5}, "--release-after 5.0 is only for the CPU"),
        ({"backend": "torch", "kv_cache_dtype": "int8"}, "--kv-cache-dtype int8 is only for the CPU"),
        ({"backend": "torch", "activations": "float32"}, "--activations float32 is only for the CPU"),
        ({"backend": "torch", "dtype": "float32"}, "--dtype float32 is only for the CPU"),
        ({"backend": "torch", "weight_cache": "1GiB"}, "--weight-cache 1GiB is only for the CPU"),
    ],
    ids=str,
)
def test_refusals(tiny, options, cause):
    with pytest.raises(StartupError, match=cause):
        choose(tiny, **options)


def test_a_gpu_that_is_passed_over_is_explained(tiny, monkeypatch, caplog):
    monkeypatch.setattr(choice, "has_driver", lambda: True)
    assert isinstance(choose(tiny, device="cpu"), CpuLoader) and not caplog.text
    assert (
        isinstance(choose(tiny, kv_cache_dtype="int8"), CpuLoader) and "not used. --kv-cache-dtype int8" in caplog.text
    )
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    assert isinstance(choose(tiny), CpuLoader) and "pip install '.[cuda]'" in caplog.text


def test_planning_for_a_gpu_that_is_not_here(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"]))
    assert "14.96 GiB" in plan(tmp_path, "--memory", "16GiB", "--gpu-memory", "72GiB")  # 8,030,261,248 weights.
    plan_with = partial(plan, tmp_path, "--memory", "16GiB", "--max-model-len", 4096, "--gpu-memory")
    with pytest.raises(StartupError) as refused:
        plan_with("12GiB")
    advised = float(re.search(r"Raise --gpu-memory past ([\d.]+) GiB", str(refused.value))[1])
    with pytest.raises(StartupError, match="Raise --gpu-memory"):
        plan_with(f"{advised - 0.01:.2f}GiB")
    assert "Context: 4096 tokens" in plan_with(f"{advised + 0.01:.2f}GiB")
    with pytest.raises(StartupError, match="Give a size"):
        plan_with("50%")


def test_on_cpu_tensors_it_answers_as_the_cpu_back_end_does(tiny, server):
    def ids(server, ask):
        return server.ids("la la la la la la", max_tokens=12, ignore_eos=True, repetition_penalty=1.1, **ask)

    options = {"backend": "torch", "device": "cpu", "dtype": "float16", "max_model_len": 512, "batch_invariant": True}
    with InProcessServer(tiny, real=True, **options) as other, ThreadPoolExecutor() as pool:
        assert list(pool.map(ids, [other] * 3, ASKS)) == [ids(server, ask) for ask in ASKS]
        other.wait_until_idle()


def test_models_on_a_gpu_have_its_account(tiny, tmp_path):
    folder = Folder(tmp_path)
    for name, group in {
        "second": "kind: KIND_GPU gpus: [3]",
        "both": "gpus: [0, 1]",
        "packed": "kind: KIND_GPU",
    }.items():
        folder.write(f"{name}/config.pbtxt", f'backend: "vllm" instance_group {{ {group} }}')
        settings = {"model": str(tiny), "gpu_memory_utilization": 0.375, "max_model_len": 512, "max_num_seqs": 4}
        folder.write(
            f"{name}/1/model.json", json.dumps(settings | ({"kv_cache_dtype": "int8"} if name == "packed" else {}))
        )
    flags = ["--model-control-mode", "explicit", "--memory", "10GiB", "--max-model-len", 512, "--max-num-seqs", 4]
    flags += ["--threads", 1]
    with serving_repository(folder, tiny, "--served-model-name", "main", *flags, PYTHONPATH=STAND_IN) as triton:
        server = triton.server
        assert "list fewer gpus" in failure(triton.http.load_model, "both")[1]
        assert re.search(
            "model.json's kv_cache_dtype int8 .* use KIND_CPU", failure(triton.http.load_model, "packed")[1]
        )
        triton.http.load_model("second")
        assert re.search("Stand-in 0.*Stand-in 3", server.log, re.DOTALL)
        for name, share in {"main": 0.9, "second": 0.375}.items():
            assert len(server.ids(model=name, max_tokens=70, ignore_eos=True)) == 70
            own = [sample for sample in server.samples() if sample.labels.get("model_name") == name]
            planned = [s.value for s in own if "planned" in s.name and s.labels["account"].startswith("gpu_")]
            budget = server.metric("forebay:memory_gpu_budget_bytes", model_name=name)
            assert budget == int(share * (2 << 30)) and 0 <= budget - sum(planned) < 1 << 16
            assert server.metric("forebay:memory_used_bytes", account="gpu_kv", model_name=name) > 0
        gpu, second, _ = server.http.get("/status").json()["memory"]
        assert (second["name"], second["budget"]) == ("GPU memory of second", int(0.375 * (2 << 30)))
        kv = server.metric("forebay:memory_used_bytes", account="gpu_kv", model_name="main")
        assert (gpu["budget"], gpu["parts"]["kv"] + gpu["parts"]["cache"]) == (int(0.9 * (2 << 30)), kv)
