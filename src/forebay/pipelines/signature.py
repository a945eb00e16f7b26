"""A model's inputs and outputs, and the checks of a request against them. The checks need none of a tensor's data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import DataType

from forebay.pipelines.config import Config, path_inside, read_model_file
from forebay.pipelines.tensors import DTYPES, InferTensor, Tensors
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

Dims = tuple[int, ...]
MAX_STRINGS = 1 << 20
"""The most elements in one BYTES input. A model gets an object for each, many times the size of a short string."""
MAX_REMEMBERED = 64


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """One input or output. A size of -1 is free, and if the model batches, both shapes start with such an axis."""

    datatype: str
    shape: Dims
    model_shape: Dims
    """The shape that the model itself sees, which differs if the config has a `reshape`."""
    optional: bool = False
    ragged: bool = False
    labels: Sequence[str] = ()
    accepted: set[object] = field(default_factory=set, init=False, compare=False, repr=False)
    """Some of the datatypes, shapes and sizes that have passed an input's checks, and need not take them again."""

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            0 <= size < 2**31 if own == -1 else size == own for size, own in zip(shape, self.shape, strict=True)
        )


class Signature:
    def __init__(self, config: Config, folder: Path) -> None:
        self.name: str = config.name
        self.max_batch_size: int = config.max_batch_size
        self.batch_axes = 1 if self.max_batch_size else 0
        self.inputs = {
            entry.name: self._spec(entry, optional=entry.optional, ragged=entry.allow_ragged_batch)
            for entry in config.input
        }
        self.outputs = {
            entry.name: self._spec(entry, labels=read_labels(folder, entry.label_filename)) for entry in config.output
        }
        self._reshapes = any(spec.shape != spec.model_shape for spec in (*self.inputs.values(), *self.outputs.values()))

    def check_request(self, inputs: Tensors, requested_outputs: Collection[str]) -> int:
        """Check a whole request, and return its batch size."""
        for name, tensor in inputs.items():
            self.check_input(name, tensor.datatype, tensor.shape, tensor.blob.size)
        for name, spec in self.inputs.items():
            if name not in inputs and not spec.optional:
                raise InvalidRequest(f"The request lacks the input {name!r}, which the model {self.name!r} needs.")
        self.check_outputs(requested_outputs)
        if not self.max_batch_size:
            return 1
        sizes = {tensor.shape[0] for tensor in inputs.values()}
        if len(sizes) > 1:
            raise InvalidRequest(
                f"The inputs have different batch sizes, {sorted(sizes)}. Make their first axes equal."
            )
        return max(sizes, default=1)

    def check_input(self, name: str, datatype: str, shape: Sequence[int], size: int | None = None) -> None:
        """Check one input. `size` is the length of its data in bytes, if that is known."""
        spec = self.inputs.get(name)
        if not spec:
            raise InvalidRequest(
                f"The model {self.name!r} has no input {quoted(name)}. It has {', '.join(self.inputs)}."
            )
        description = (datatype, tuple(shape), size)
        if description in spec.accepted:
            return
        if datatype != spec.datatype:
            raise InvalidRequest(
                f"The input {name!r} is {quoted(datatype)}, but the model {self.name!r} takes {spec.datatype}."
            )
        if not spec.fits(shape):
            raise InvalidRequest(
                f"The input {name!r} has the shape {list(shape[:16])}, but the model {self.name!r} takes "
                f"{list(spec.shape)}."
            )
        if self.max_batch_size and not 0 < shape[0] <= self.max_batch_size:
            raise InvalidRequest(
                f"The batch size is {shape[0]}, but must be from 1 to {self.max_batch_size} for the model "
                f"{self.name!r}."
            )
        strings = datatype == "BYTES"
        if strings and prod(shape) > MAX_STRINGS:
            raise InvalidRequest(f"The input {name!r} has over {MAX_STRINGS:,} elements of BYTES. Send fewer at once.")
        needed = prod(shape) * (4 if strings else DTYPES[datatype].itemsize)
        if size is not None and (size < needed if strings else size != needed):
            takes = f"at least {needed}" if strings else needed
            raise InvalidRequest(f"The input {name!r} has {size} bytes, but its shape {list(shape)} takes {takes}.")
        if len(spec.accepted) >= MAX_REMEMBERED:
            spec.accepted.clear()
        spec.accepted.add(description)

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.outputs:
                raise InvalidRequest(
                    f"The model {self.name!r} has no output {quoted(name)}. It has {', '.join(self.outputs)}."
                )

    def batch_key(self, inputs: Tensors) -> object:
        """Return a value that is equal for requests that can share a batch."""
        return {name: tensor.shape[1:] for name, tensor in inputs.items() if not self.inputs[name].ragged}

    def reshape_inputs(self, inputs: Tensors) -> Tensors:
        """Give a client's tensors the shapes that the model sees."""
        if not self._reshapes:
            return inputs
        specs = self.inputs
        return {name: _reshape(each, specs[name].shape, specs[name].model_shape) for name, each in inputs.items()}

    def reshape_outputs(self, outputs: Tensors) -> Tensors:
        """Give the model's tensors the shapes that a client sees."""
        if not self._reshapes:
            return outputs
        specs = self.outputs
        return {name: _reshape(each, specs[name].model_shape, specs[name].shape) for name, each in outputs.items()}

    def _spec(self, entry: Any, **details: Any) -> TensorSpec:
        batch = (-1,) * self.batch_axes
        model_dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
        return TensorSpec(
            datatype=DataType.Name(entry.data_type).removeprefix("TYPE_").replace("STRING", "BYTES"),
            shape=(*batch, *entry.dims),
            model_shape=(*batch, *model_dims),
            **details,
        )


def _reshape(tensor: InferTensor, source: Dims, target: Dims) -> InferTensor:
    """The target's free axes take, in order, the sizes that the tensor has on the source's free axes."""
    if source == target:
        return tensor
    free_sizes = (size for size, declared in zip(tensor.shape, source, strict=False) if declared == -1)
    shape = tuple(next(free_sizes, 1) if size == -1 else size for size in target)
    if prod(shape) != prod(tensor.shape):
        raise ForebayError(
            f"The model gave the shape {list(tensor.shape)} for a reshape of {list(source)}.", code=Code.INTERNAL
        )
    return tensor.reshaped(shape)


def read_labels(folder: Path, name: str) -> list[str]:
    text = read_model_file(path_inside(folder, name, "label_filename"), "Check label_filename.") if name else ""
    return [line.rstrip() for line in text.split("\n")] if text else []
