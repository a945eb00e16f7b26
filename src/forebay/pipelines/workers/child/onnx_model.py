"""An ONNX model under ONNX Runtime, on the CPU or with its CUDA provider."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime

from forebay.pipelines.tuning import OnnxTuning, read_cuda_options, read_tuning
from forebay.pipelines.workers.child.array_model import ArrayModel, Arrays, sequence_tensors
from forebay.pipelines.workers.child.connection import WorkerError

CUDA_PROVIDER = "CUDAExecutionProvider"
_TYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "bfloat16": "BF16"}
_OPTIMIZATION_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class OnnxModel(ArrayModel):
    def __init__(self, file: Path, config: str, threads: int, device: str | None, default_max_batch_size: int) -> None:
        """As in Triton, a model with no `device` runs on the CPU."""
        self._default_max_batch_size = default_max_batch_size
        settings = json.loads(config)
        tuning = read_tuning(OnnxTuning, settings)
        gpu = (device or "").partition(":")[2]
        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu:
            onnxruntime.preload_dlls()  # This finds the CUDA libraries that pip has installed.
            providers.insert(0, (CUDA_PROVIDER, read_cuda_options(settings) | {"device_id": gpu}))
        onnxruntime.disable_telemetry_events()
        options = _session_options(settings, tuning, threads)
        try:
            path = file / "model.onnx" if file.is_dir() else file
            self._session = onnxruntime.InferenceSession(path, options, providers=providers)
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            raise WorkerError(f"ONNX Runtime cannot read {file.name}: {error}") from None
        # Unless it is stopped, ONNX Runtime moves to the CPU whenever a provider fails, at the start or during a run.
        self._session.disable_fallback()
        if gpu and CUDA_PROVIDER not in self._session.get_providers():
            raise WorkerError(
                f"ONNX Runtime could not start its CUDA provider on GPU {gpu}, and the server's log has its reason. "
                "Install the CUDA and cuDNN that it needs or, to run the model on the CPU, add --device cpu."
            )
        self._run_options = _run_options(tuning, gpu)
        self._nodes = {"input": self._session.get_inputs(), "output": self._session.get_outputs()}

    def complete_config(self, config: str) -> str:
        """Fill in the tensors. If the config has none, a model whose first axes are all free is taken to batch."""
        settings = json.loads(config)
        says_nothing = not (settings["max_batch_size"] or settings["input"] or settings["output"])
        if says_nothing and all(_dims(node)[:1] == [-1] for nodes in self._nodes.values() for node in nodes):
            settings["max_batch_size"] = self._default_max_batch_size
        if settings["max_batch_size"] > 1 and "sequence_batching" not in settings:
            settings.setdefault("dynamic_batching", {})
        for side, nodes in self._nodes.items():
            given = {entry["name"]: entry for entry in settings[side]}
            for node in nodes:
                if node.name in given:
                    entry = given[node.name]
                elif node.name in sequence_tensors(settings, side):
                    continue
                elif side == "input" or not given:  # A config that lists outputs leaves the others out on purpose.
                    entry = {"name": node.name, "dims": [], "data_type": "TYPE_INVALID"}
                    settings[side].append(entry)
                else:
                    continue
                if entry["data_type"] == "TYPE_INVALID":
                    entry["data_type"] = _data_type(node)
                if not entry["dims"]:
                    dims = _dims(node)[1:] if settings["max_batch_size"] else _dims(node)
                    entry |= {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}
        return json.dumps(settings)

    def initialize(self, arguments: dict[str, str]) -> None:
        """Check the config against the model. The error has one line for each mismatch."""
        mismatches = "\n".join(self._mismatches(json.loads(arguments["model_config"])))
        if mismatches:
            raise WorkerError(mismatches)

    def _mismatches(self, settings: dict[str, Any]) -> Iterator[str]:
        batch_axis = [-1] if settings["max_batch_size"] > 0 else []
        fed = [entry["name"] for entry in settings["input"]] + sequence_tensors(settings, "input")
        for node in self._nodes["input"]:
            if node.name not in fed:
                yield f"The config lacks the model's input {node.name!r}. Add it."
        for side, nodes in self._nodes.items():
            known = {node.name: node for node in (*nodes, *self._session.get_overridable_initializers())}
            for name in [entry["name"] for entry in settings[side]] + sequence_tensors(settings, side):
                if name not in known:
                    yield f"The model has no {side} {name!r}. It has {', '.join(known)}."
            for entry in (entry for entry in settings[side] if entry["name"] in known):
                node = known[entry["name"]]
                dims = batch_axis + (entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])
                own = _dims(node) or dims  # An empty shape may also mean an unknown one.
                fits = len(own) == len(dims) and all(a in (-1, b) for a, b in zip(own, dims, strict=True))
                if entry["data_type"] != _data_type(node) or not fits:
                    yield (
                        f"The model's {side} {node.name!r} is {_data_type(node)} {own}, but the config makes it "
                        f"{entry['data_type']} {dims}. Correct data_type, dims or max_batch_size."
                    )

    def _run(self, feed: Arrays, names: list[str]) -> Arrays:
        return dict(zip(names, self._session.run(names, feed, self._run_options), strict=False))

    def finalize(self) -> None:
        del self._session


def _session_options(settings: dict[str, Any], tuning: OnnxTuning, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = tuning.intra_op_thread_count or threads
    options.inter_op_num_threads = tuning.inter_op_thread_count or threads
    if tuning.execution_mode:  # Only this mode starts the inter-op threads.
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    for pool in ("intra_op", "inter_op"):
        options.add_session_config_entry(f"session.{pool}.allow_spinning", "0")  # Other models need those cycles.
    options.enable_cpu_mem_arena = tuning.enable_mem_arena
    options.enable_mem_pattern = tuning.enable_mem_pattern
    if tuning.initializers_bypass_arena:
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    level = settings.get("optimization", {}).get("graph", {}).get("level")
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, _OPTIMIZATION_LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    return options


def _run_options(tuning: OnnxTuning, gpu: str) -> Any:
    """ONNX Runtime fails a run that names an arena which this instance does not have."""
    arenas = []
    if "cpu" in tuning.arenas_to_shrink and tuning.enable_mem_arena:
        arenas.append("cpu:0")
    if "gpu" in tuning.arenas_to_shrink and gpu:
        arenas.append(f"gpu:{gpu}")
    options = onnxruntime.RunOptions()
    if arenas:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", ";".join(arenas))
    return options


def _dims(node: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in node.shape]


def _data_type(node: Any) -> str:
    if not node.type.startswith("tensor("):
        raise WorkerError(f"The model's {node.name!r} is a {node.type}, and only tensors can be served. Export it so.")
    name = node.type.removeprefix("tensor(").removesuffix(")")
    return f"TYPE_{_TYPES.get(name, name.upper())}"
