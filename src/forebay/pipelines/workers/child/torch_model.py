"""A model of the pytorch backend: TorchScript in model.pt, or a `torch.nn.Module` in model.py.

The config's tensors are matched to the model's arguments and results by Triton's rules, in `_positions`.
"""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forebay.pipelines.tensors import DTYPES
from forebay.pipelines.tuning import TorchTuning, read_tuning
from forebay.pipelines.workers.child.array_model import ArrayModel, Arrays, sequence_tensors
from forebay.pipelines.workers.child.connection import WorkerError
from forebay.pipelines.workers.child.model_file import import_model_file
from forebay.runtime.errors import Code


class TorchModel(ArrayModel):
    def __init__(self, file: Path, config: str, threads: int, device: str | None) -> None:
        """With no `device`, the model places its own weights, and gets its inputs on the CPU if it is TorchScript."""
        settings = json.loads(config)
        tuning = read_tuning(TorchTuning, settings)
        self._tuning = tuning
        torch.set_num_threads(tuning.intra_op_thread_count or tuning.num_threads or threads)
        torch.set_num_interop_threads(tuning.inter_op_thread_count or tuning.num_interop_threads or 1)
        torch.backends.cudnn.enabled = not tuning.disable_cudnn
        if device and device != "cpu":
            if not torch.cuda.is_available():
                raise WorkerError(
                    f"torch {torch.__version__} cannot use the GPU. Install a build for this machine's CUDA driver or, "
                    "to run the model on the CPU, add --device cpu."
                )
            torch.cuda.set_device(device)
        inputs = [entry["name"] for entry in settings["input"]] + sequence_tensors(settings, "input")
        outputs = [entry["name"] for entry in settings["output"]] + sequence_tensors(settings, "output")
        outputs = list(dict.fromkeys(outputs))
        self._output_types = {entry["name"]: entry["data_type"] for entry in settings["output"]}
        self._argument_names: dict[str, str] | None = None
        """Each input's keyword. This is None if the model takes the inputs in order, or in one dictionary."""
        self._inputs = inputs
        self._takes_dictionary = False
        if file.suffix == ".py":
            self._module = _load_class(file, device)
            self._device = device or next(self._module.parameters(), torch.empty(0)).device
            self._output_positions = {name: index for index, name in enumerate(outputs)}
        else:
            self._module = _load_script(file, device)
            self._device = device or "cpu"
            self._output_positions = _positions(outputs)
            self._match_arguments()
        self._module.eval()

    def complete_config(self, config: str) -> str:
        return config

    def initialize(self, arguments: dict[str, str]) -> None:
        """The model is ready once it has been read."""

    def finalize(self) -> None:
        del self._module

    def _match_arguments(self) -> None:
        """Check the config against a TorchScript model's schema, and find the argument that each input is."""
        schema = self._module.forward.schema
        arguments = schema.arguments[1:]  # The first is self.
        self._takes_dictionary = [str(argument.type) for argument in arguments] == ["Dict[str, Tensor]"]
        if not self._takes_dictionary:
            names = [argument.name for argument in arguments]
            by_name = set(self._inputs) <= set(names)
            positions = {name: names.index(name) for name in self._inputs} if by_name else _positions(self._inputs)
            required = {index for index, argument in enumerate(arguments) if not argument.has_default_value()}
            taken = set(positions.values())
            if len(taken) < len(positions) or not required <= taken <= set(range(len(names))):
                raise WorkerError(
                    f"The model's forward takes ({', '.join(names)}), but the config's inputs are "
                    f"({', '.join(self._inputs)}). Give each argument one input, named as it is or as NAME__INDEX."
                )
            self._argument_names = {name: names[index] for name, index in positions.items()}

    def _run(self, feed: Arrays, names: list[str]) -> Arrays:
        tuning = self._tuning
        with (
            torch.inference_mode(tuning.inference_mode),
            torch.no_grad(),
            torch.jit.optimized_execution(not tuning.disable_optimized_execution),  # type: ignore[attr-defined]
        ):
            result = self._forward({name: _to_torch(array, self._device) for name, array in feed.items()})
            outputs = {name: self._output(result, name) for name in names}
        if tuning.enable_cache_cleaning:
            torch.cuda.empty_cache()
        return outputs

    def _forward(self, values: dict[str, Any]) -> Any:
        if self._takes_dictionary:
            return self._module(values)
        if self._argument_names is None:
            return self._module(*(values.get(name) for name in self._inputs))
        return self._module(**{self._argument_names[name]: value for name, value in values.items()})

    def _output(self, result: Any, name: str) -> NDArray[Any]:
        if isinstance(result, dict):
            value = result.get(name)
        else:
            values = result if isinstance(result, tuple | list) and not _is_strings(result) else [result]
            position = self._output_positions[name]
            value = values[position] if position < len(values) else None
        if not (isinstance(value, torch.Tensor) or _is_strings(value)):
            raise WorkerError(
                f"The model returned no tensor or List[str] for the output {name!r}. Correct the config's outputs.",
                code=Code.INTERNAL,
            )
        array = _to_numpy(value)
        declared = self._output_types.get(name)
        if declared and array.dtype != DTYPES[declared.removeprefix("TYPE_").replace("STRING", "BYTES")]:
            raise WorkerError(
                f"The model's output {name!r} is {array.dtype}, but the config has {declared}. Correct its data_type.",
                code=Code.INTERNAL,
            )
        return array


def _positions(names: list[str]) -> dict[str, int]:
    """If every name has the form NAME__INDEX, the indices are the positions. Otherwise the config's order is."""
    indices = [name.partition("__")[2] for name in names]
    if all(re.fullmatch(r"[0-9]+", index) for index in indices):
        return {name: int(index) for name, index in zip(names, indices, strict=True)}
    return {name: position for position, name in enumerate(names)}


def _load_script(file: Path, device: str | None) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, which its users cannot help.
            return torch.jit.load(file, map_location=device)  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise WorkerError(
            f"torch cannot read {file.name} as TorchScript: {str(error).strip()} Save it with torch.jit.save or, "
            'if it holds only weights, put its class in model.py and set runtime: "model.py".'
        ) from None


def _load_class(file: Path, device: str | None) -> Any:
    """As in Triton, the model is the first subclass of Module by name, and the .pt file has its weights."""
    classes = [
        value
        for _, value in sorted(vars(import_model_file(file)).items())
        if isinstance(value, type) and issubclass(value, torch.nn.Module) and not value.__module__.startswith("torch.")
    ]
    if not classes:
        raise WorkerError(f"{file.name} has no subclass of torch.nn.Module. Define one that takes no arguments.")
    module = classes[0]()
    weights = file.with_suffix(".pt")
    if weights.exists():
        module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    return module.to(device) if device else module


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _to_torch(array: NDArray[Any], device: str | torch.device) -> Any:
    if array.dtype == DTYPES["BYTES"]:
        return array.ravel().tolist()
    array = np.require(array, requirements=["WRITEABLE", "ALIGNED"])  # A model may change its inputs in place.
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _to_numpy(value: Any) -> NDArray[Any]:
    if isinstance(value, list):
        return np.array(value, object)
    is_bfloat16 = value.dtype == torch.bfloat16  # NumPy has no such type of its own.
    array: NDArray[Any] = (value.view(torch.int16) if is_bfloat16 else value).numpy(force=True)
    return array.view(DTYPES["BF16"]) if is_bfloat16 else array
