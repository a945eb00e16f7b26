"""An inference request over either transport, from its parsed parts to the outputs that it asked for."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Self

import numpy as np

from forebay.api.kserve.control import Control
from forebay.api.kserve.shared_tensors import REGION_PARAMETER, SHARED_PARAMETERS, SharedTensors, find_slice
from forebay.config.sizes import format_size
from forebay.memory.accounts import Charge
from forebay.memory.limits import KIB
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.pipelines.scheduling.sequence_line import SequenceFlags
from forebay.pipelines.tensors import InferTensor, Parameters, Tensors, from_strings
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

MAX_METADATA_BYTES = 256 * KIB
"""The limit on a request apart from its tensors' data."""
METADATA_EXPANSION = 32
"""A waiting request takes this many bytes for each byte of its metadata."""
REQUEST_OVERHEAD = 4 * KIB
MAX_CLASSES = 1 << 16
TRANSPORT_CODES = Code.CLIENT_TIMEOUT, Code.BODY_TOO_LARGE, Code.UNSUPPORTED_ENCODING
"""These errors say that a body never arrived in a readable form, which is no failure of the model."""


class Inference:
    """A transport enters this with `with`, fills it in as it parses, calls `submit`, and formats the `outputs`."""

    def __init__(self, control: Control, name: str, version: str) -> None:
        self.model = control.find(name, version)
        """This is the copy of the model that the request is checked against, and after `submit` the one that has it."""
        self.charge = Charge(self.model.input_account)
        self.id = ""
        self.parameters: Parameters = {}
        self.inputs: Tensors = {}
        self.shared: SharedTensors | None = None
        """If this is set, the transport calls `read_shared_inputs` before `submit`, and `write_shared_outputs`."""
        self.records_errors = True
        """Whether an error that leaves the `with` block is added to the model's statistics."""
        self._control = control
        self._version = version
        self.requested_outputs: dict[str, int] = {}
        """For each output that was asked for, the number of classes to give, or 0 for the tensor itself."""
        self._accepted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A request that is refused before it reaches the model counts among the model's failures too."""
        self.inputs = {}
        if not self._accepted:
            self.charge.release()
        if isinstance(error, ForebayError) and self.records_errors and error.code not in TRANSPORT_CODES:
            self.model.stats.record_failure(error.code)

    def charge_metadata(self, size: int) -> None:
        if size > MAX_METADATA_BYTES:
            raise InvalidRequest(
                f"Apart from tensor data, the request is over {format_size(MAX_METADATA_BYTES)}. Send less."
            )
        self.charge.grow(REQUEST_OVERHEAD + METADATA_EXPANSION * size)

    def check_input(
        self, name: str, datatype: str, shape: Sequence[int], size: int | None, unknown_parameters: Iterable[str]
    ) -> None:
        _refuse_parameters(unknown_parameters, "input")
        if name in self.inputs or (self.shared and name in self.shared.inputs):
            raise InvalidRequest(f"The request has the input {quoted(name)} twice. Send it once.")
        self.model.signature.check_input(name, datatype, shape, size)

    def add_shared_input(self, name: str, datatype: str, shape: tuple[int, ...], parameters: Parameters) -> None:
        """Add an input whose parameters name a region of shared memory."""
        place = find_slice(self._control.repository.regions, name, parameters)
        self.check_input(name, datatype, shape, place.size, parameters.keys() - SHARED_PARAMETERS)
        self.shared = self.shared or SharedTensors()
        self.shared.inputs[name] = (datatype, shape, place)

    async def read_shared_inputs(self) -> None:
        assert self.shared
        self.inputs |= await self.shared.read_inputs(self.charge)

    async def write_shared_outputs(self, response: InferResponse) -> None:
        assert self.shared
        await self.shared.write_outputs(response)

    def request_output(self, name: str, parameters: Parameters) -> None:
        classes = parameters.pop("classification", 0)
        if type(classes) is not int or classes < 0:
            raise InvalidRequest("An output's classification must be a number of classes.")
        if REGION_PARAMETER in parameters:
            if classes:
                raise InvalidRequest(f"The output {quoted(name)} cannot have both a classification and shared memory.")
            self.shared = self.shared or SharedTensors()
            self.shared.outputs[name] = find_slice(self._control.repository.regions, name, parameters)
            parameters = {key: parameters[key] for key in parameters.keys() - SHARED_PARAMETERS}
        _refuse_parameters(parameters, "output")
        self.model.signature.check_outputs([name])
        if classes and self.model.signature.outputs[name].datatype in ("BYTES", "BOOL"):
            raise InvalidRequest(f"The output {name!r} is not numeric, so it cannot have a classification.")
        self.requested_outputs[name] = classes

    def submit(self, can_stream: bool, follows: InferRequest | None = None) -> InferRequest:
        """Hand the inputs and their charge to the model. It is looked up again, since it may have been reloaded."""
        self.model = self._control.find(self.model.name, self._version)
        if "sequence_id" in self.parameters:
            self.model = self.model.copy_for(SequenceFlags.of(self.parameters))
        if self.model.decoupled and not can_stream:
            raise ForebayError(
                f"The model {self.model.name!r} has a decoupled transaction policy, so it may answer many times. "
                "Use generate_stream, or gRPC's ModelStreamInfer.",
                code=Code.UNSUPPORTED,
            )
        request = InferRequest(self.inputs, self.requested_outputs, self.id, self.parameters)
        request.follows = follows
        self.inputs = {}
        self.records_errors = False  # From here on the model records them.
        self.model.submit(request)
        self._accepted = True
        charge = self.charge
        request.on_finish.append(lambda _: charge.release())
        return request

    def charge_reply(self, reply: bytes) -> Charge:
        """Charge a gRPC reply, which is a copy of the outputs."""
        return self.model.tensor_account.force(len(reply))

    def take_outputs(self, response: InferResponse) -> Tensors:
        """Take the tensors out of a response, in the order in which they were asked for. Raise if it is an error."""
        given = response.check().outputs
        response.outputs = {}
        return {
            name: self._classify(name, given[name]) if self.requested_outputs.get(name) else given[name]
            for name in self.requested_outputs or self.model.signature.outputs
            if name in given
        }

    def _classify(self, name: str, tensor: InferTensor) -> InferTensor:
        """Give each row's top classes as score:index, with :label if there is one. Ties go to the lower index."""
        batch_shape = tensor.shape[: self.model.signature.batch_axes]
        width = prod(tensor.shape[len(batch_shape) :])
        count = min(self.requested_outputs[name], width)
        if prod(batch_shape) * count > MAX_CLASSES:
            raise InvalidRequest(
                f"The classification of {name!r} would have over {MAX_CLASSES:,} entries. Ask for fewer."
            )
        labels = self.model.labels(name)
        template = "{}:{}" if "INT" in tensor.datatype else "{:f}:{}"
        classes = []
        for row in tensor.array().reshape(prod(batch_shape), width):
            # Negating the scores would wrap unsigned ones, so the row is reversed around a stable sort instead.
            for index in width - 1 - np.argsort(row[::-1], kind="stable")[::-1][:count]:
                label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
                classes.append((template.format(row[index].item(), index) + label).encode())
        classified = from_strings(classes, (*batch_shape, count))
        classified.blob.charge_to(self.model.tensor_account)
        return classified


def _refuse_parameters(names: Iterable[str], side: str) -> None:
    for name in names:
        if name in SHARED_PARAMETERS:
            raise InvalidRequest(f"An {side} with the parameter {name} needs {REGION_PARAMETER} too.")
        raise InvalidRequest(f"An {side} has no parameter {quoted(name)}. Leave it out.")
