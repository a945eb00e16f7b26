"""The tensors that the server gives a stateful model beside a client's: control inputs and implicit state."""

from copy import deepcopy
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelSequenceBatching

from forebay.config.sizes import format_size
from forebay.pipelines.config import Config, path_inside
from forebay.pipelines.config.sequences import control_data_type, false_and_true
from forebay.pipelines.scheduling.sequence_line import SequenceFlags, SequenceId
from forebay.pipelines.signature import Dims, Signature
from forebay.pipelines.tensors import DTYPES, Blob, InferTensor, Tensors, from_array, from_strings
from forebay.runtime.errors import InvalidRequest

Control = ModelSequenceBatching.Control


def worker_signature(config: Config, folder: Path) -> Signature:
    """Return the signature that the model itself has. The added inputs are optional, for the sake of warm-up."""
    config = deepcopy(config)
    settings = config.sequence_batching
    for entry in settings.control_input:
        config.input.add(name=entry.name, data_type=control_data_type(entry.control[0]), dims=[1], optional=True)
    outputs = {entry.name for entry in config.output}
    for state in settings.state:
        config.input.add(name=state.input_name, data_type=state.data_type, dims=state.dims, optional=True)
        if state.output_name not in outputs:
            config.output.add(name=state.output_name, data_type=state.data_type, dims=state.dims)
    return Signature(config, folder)


class ControlInputs:
    def __init__(self, config: Config, signature: Signature) -> None:
        self._model: str = config.name
        self._shape = (1,) * (signature.batch_axes + 1)
        self._switches: list[tuple[str, int, list[InferTensor]]] = []
        """For START, END and READY: the input's name, its kind, and its tensors for false and for true."""
        self._id_input = ""
        self._id_datatype = ""
        for entry in config.sequence_batching.control_input:
            control = entry.control[0]
            datatype = signature.inputs[entry.name].datatype
            if control.kind == Control.CONTROL_SEQUENCE_CORRID:
                self._id_input = entry.name
                self._id_datatype = datatype
            else:
                values = [self._tensor(value, datatype) for value in false_and_true(control)]
                self._switches.append((entry.name, control.kind, values))

    def check_id(self, id: SequenceId) -> None:
        expected = self._id_datatype
        if not expected:
            return
        if isinstance(id, str) != (expected == "BYTES"):
            given = "BYTES" if isinstance(id, str) else "UINT64"
            raise InvalidRequest(
                f"sequence batching control '{self._id_input}' data-type is '{given}', but model '{self._model}' "
                f"expects '{expected}'. Send a sequence_id of that type."
            )
        if isinstance(id, int) and id >> 8 * DTYPES[expected].itemsize:  # Cut short, it could be another's id.
            raise InvalidRequest(f"The sequence_id {id} does not fit {self._id_input!r}, which is {expected}.")

    def id_from(self, number: int) -> SequenceId:
        """Make an id of the type that the model takes."""
        return str(number) if self._id_datatype == "BYTES" else number

    def tensors(self, flags: SequenceFlags | None) -> Tensors:
        """Return the control inputs of a request, or with None those of a null request."""
        is_true = {
            Control.CONTROL_SEQUENCE_START: flags and flags.start,
            Control.CONTROL_SEQUENCE_END: flags and flags.end,
            Control.CONTROL_SEQUENCE_READY: flags,
        }
        tensors = {name: values[bool(is_true[kind])] for name, kind, values in self._switches}
        if self._id_input:
            id = flags.id if flags else 0
            if self._id_datatype == "BYTES":
                tensors[self._id_input] = from_strings([str(id or "").encode()], self._shape)
            else:
                wide = np.full(self._shape, id, np.uint64)
                tensors[self._id_input] = from_array(wide.astype(DTYPES[self._id_datatype]))
        return tensors

    def _tensor(self, value: float, datatype: str) -> InferTensor:
        return from_array(np.full(self._shape, value, DTYPES[datatype]))


def initial_state(config: Config, signature: Signature, folder: Path, max_bytes: int) -> Tensors:
    """Return the state that a sequence starts with. Without an `initial_state` it is zeros, and a free axis is 1."""
    tensors = {}
    for state in config.sequence_batching.state:
        given = state.initial_state[0] if state.initial_state else None
        shape = (1,) * signature.batch_axes + tuple(given.dims if given else map(abs, state.dims))
        datatype = signature.inputs[state.input_name].datatype
        _check_size(state, _min_size(datatype, shape), max_bytes)
        if given and given.data_file:
            tensor = _read_state(state, folder, datatype, shape, max_bytes)
        else:
            tensor = zeros(datatype, shape)
        tensors[state.input_name] = tensor
    return tensors


def zeros(datatype: str, shape: Dims) -> InferTensor:
    """For BYTES, the zeros are the lengths of empty strings."""
    return InferTensor(datatype, shape, Blob(bytes(_min_size(datatype, shape))))


def _min_size(datatype: str, shape: Dims) -> int:
    return prod(shape) * (4 if datatype == "BYTES" else DTYPES[datatype].itemsize)


def _check_size(state: Any, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidRequest(
            f"The state {state.input_name!r} takes {format_size(size)}, and the model's sequences may have "
            f"{format_size(max_bytes)}. Shrink its dims, or raise --memory."
        )


def _read_state(state: Any, folder: Path, datatype: str, shape: Dims, max_bytes: int) -> InferTensor:
    name = state.initial_state[0].data_file
    path = path_inside(folder / "initial_state", name, "data_file")
    needed = _min_size(datatype, shape)
    try:
        size = path.stat().st_size if datatype == "BYTES" else needed
        _check_size(state, size, max_bytes)
        with path.open("rb") as file:
            tensor = InferTensor(datatype, shape, Blob(file.read(size)))
    except OSError as error:
        raise InvalidRequest(f"Cannot read initial_state/{name}: {error.strerror}. Check data_file.") from None
    if tensor.blob.size < needed:
        raise InvalidRequest(
            f"The initial_state of {state.input_name!r} takes {needed} bytes, but {name} has only {tensor.blob.size}."
        )
    if datatype == "BYTES":
        list(tensor.strings())  # This raises unless the file has exactly the elements of the shape.
    return tensor
