"""gRPC's inference messages. Raw tensors go straight from and to protobuf's wire format, which saves two copies."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from forebay.api.kserve.control import Control
from forebay.api.kserve.inference import Inference
from forebay.api.kserve.shared_tensors import REGION_PARAMETER
from forebay.api.transport.grpc.wire import varints
from forebay.memory.accounts import Charge
from forebay.memory.limits import PROTOBUF_EXPANSION
from forebay.pipelines.request import InferResponse
from forebay.pipelines.signature import Dims
from forebay.pipelines.tensors import DTYPES, Blob, InferTensor, from_array, from_strings
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

MAX_FIELDS = 4096
MAX_ERROR_ID_LENGTH = 1024
MAX_SMALL_MESSAGE = 4 << 10
"""A message of up to this size is parsed whole, since copying its tensors costs less than finding them."""
MAX_REPLY_BYTES = 2**31 - 1024
# A field's tag is its number, followed by three bits for its wire type.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_RAW_INPUT_TAG = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_RAW_OUTPUT_TAG = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_STREAMED_RESPONSE_TAG = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_CONTENTS_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def split_fields(data: bytes | bytearray) -> Iterator[tuple[int, int, int, int]]:
    """Yield each top-level field's tag, its start, the start of its value, and the index just past it."""
    start = 0
    for _ in range(MAX_FIELDS):
        if start == len(data):
            return
        tag, value_start = _read_varint(data, start)
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            size, value_start = _read_varint(data, value_start)
            stop = value_start + size
        elif wire_type == _VARINT:
            _, stop = _read_varint(data, value_start)
        elif wire_type in _FIXED_SIZES:
            stop = value_start + _FIXED_SIZES[wire_type]
        else:
            raise _malformed()
        if stop > len(data):
            raise _malformed()
        yield tag, start, value_start, stop
        start = stop
    raise InvalidRequest(f"The request has over {MAX_FIELDS} tensors and parameters. Send fewer.")


def parse(message_type: Any, data: bytes | bytearray) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise _malformed() from None


def read_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name in given for _, value in given[name].ListFields()} if given else {}


class Address(NamedTuple):
    """The fields that say which request a refused one was."""

    model: str
    version: str
    id: str
    sequence_id: Any

    @staticmethod
    def of(message: Any) -> "Address":
        sequence_id = read_parameters(message.parameters).get("sequence_id")
        return Address(message.model_name, message.model_version, message.id[:MAX_ERROR_ID_LENGTH], sequence_id)


def read_address(head: bytes) -> Address:
    """Read a request's first bytes. Clients write fields in order, and the tensors come after these."""
    message = pb.ModelInferRequest()
    with suppress(ForebayError, DecodeError):
        for _, start, _, stop in split_fields(head):
            message.MergeFromString(head[start:stop])
    return Address.of(message)


class InferMessage:
    """A ModelInferRequest whose raw inputs stay in the bytes that were received."""

    def __init__(self, data: bytearray, call_charge: Charge) -> None:
        """The model is not known until the message is parsed, so the parsing is checked against the call's charge."""
        self._size = len(data)
        self._raw_inputs: list[bytes | memoryview] = []
        if len(data) <= MAX_SMALL_MESSAGE:
            self._message = parse(pb.ModelInferRequest, data)
            self._raw_inputs = self._message.raw_input_contents[:]
            self._parsed_size = len(data) - sum(map(len, self._raw_inputs))
        else:
            others = self._take_raw_inputs(data)
            self._parsed_size = sum(map(len, others))
            call_charge.check(PROTOBUF_EXPANSION * self._parsed_size)
            self._message = parse(pb.ModelInferRequest, b"".join(others))
        self.id: str = self._message.id

    @property
    def address(self) -> Address:
        return Address.of(self._message)

    def _take_raw_inputs(self, data: bytearray) -> list[memoryview]:
        """Keep views of the raw inputs, and return the other fields."""
        view = memoryview(data)
        others = []
        for tag, start, value_start, stop in split_fields(data):
            if tag == _RAW_INPUT_TAG:
                self._raw_inputs.append(view[value_start:stop])
            else:
                others.append(view[start:stop])
        return others

    def new_inference(self, control: Control) -> Inference:
        return Inference(control, self._message.model_name, self._message.model_version)

    def fill(self, inference: Inference) -> None:
        message = self._message
        raw = self._raw_inputs
        entries = message.inputs[:]  # Slicing a repeated field is quicker than iterating over it.
        contents_size = sum([entry.contents.ByteSize() for entry in entries if entry.HasField("contents")])
        inference.charge_metadata(self._parsed_size if raw else self._parsed_size - contents_size)
        inference.id = self.id
        inference.parameters = read_parameters(message.parameters)
        in_message = []
        for entry in entries:
            if REGION_PARAMETER not in entry.parameters:
                in_message.append(entry)
            elif entry.contents.ByteSize():
                raise InvalidRequest(f"The input {quoted(entry.name)} has both data and shared memory. Give one.")
            else:
                parameters = read_parameters(entry.parameters)
                inference.add_shared_input(entry.name, entry.datatype, tuple(entry.shape[:]), parameters)
        if raw:
            inference.charge.grow(self._size)
            if len(raw) != len(in_message) or contents_size:
                raise InvalidRequest(
                    "With raw_input_contents, there must be one for each input, and no input may have contents."
                )
        for index, entry in enumerate(in_message):
            name = entry.name
            shape = tuple(entry.shape[:])
            inference.check_input(name, entry.datatype, shape, len(raw[index]) if raw else None, entry.parameters)
            if raw:
                inference.inputs[name] = InferTensor(entry.datatype, shape, Blob(raw[index]))
            else:
                inference.inputs[name] = _read_contents(entry, shape, inference.charge)
        for entry in message.outputs[:]:
            inference.request_output(entry.name, read_parameters(entry.parameters))


def write_response(inference: Inference, response: InferResponse, streamed: bool) -> bytes:
    """Serialize a ModelInferResponse, inside a ModelStreamInferResponse if it is `streamed`."""
    outputs = inference.take_outputs(response)
    model = inference.model
    # Serialized messages that are joined read as one, so the parts that repeat from answer to answer are made once.
    parts: list[bytes | memoryview] = [_describe_model(model.name, model.version, response.final if streamed else None)]
    if inference.id or response.parameters:
        message = pb.ModelInferResponse(id=inference.id)
        for name, value in response.parameters.items():
            field = "uint64_param" if type(value) is int and value >= 2**63 else _PARAMETER_FIELDS[type(value)]
            setattr(message.parameters[name], field, value)
        parts.insert(0, message.SerializeToString())  # It goes first, so that a model cannot override our parameter.
    for name, tensor in outputs.items():
        parts += _describe_output(name, tensor.datatype, tensor.shape, tensor.blob.size), tensor.blob.view()
    size = sum(map(len, parts))
    if size > MAX_REPLY_BYTES:
        raise ForebayError(
            "The response is over the 2 GiB that gRPC can carry. Ask for it over HTTP.", code=Code.INTERNAL
        )
    return b"".join([varints(_STREAMED_RESPONSE_TAG, size), *parts] if streamed else parts)


@lru_cache(256)
def _describe_model(name: str, version: int, final: bool | None) -> bytes:
    """`final` is None outside a stream."""
    message = pb.ModelInferResponse(model_name=name, model_version=str(version))
    if final is not None:
        message.parameters["triton_final_response"].bool_param = final
    data: bytes = message.SerializeToString()
    return data


@lru_cache(256)
def _describe_output(name: str, datatype: str, shape: Dims, size: int) -> bytes:
    """Serialize an output's entry, and then its raw contents up to where the data begins."""
    message = pb.ModelInferResponse(outputs=[{"name": name, "datatype": datatype, "shape": shape}])
    data: bytes = message.SerializeToString()
    return data + varints(_RAW_OUTPUT_TAG, size)


def write_stream_error(error: ForebayError, id: str, final: bool) -> bytes:
    message = pb.ModelStreamInferResponse(error_message=str(error) or "The model failed, and gave no cause.")
    message.infer_response.id = id
    message.infer_response.parameters["triton_final_response"].bool_param = final
    data: bytes = message.SerializeToString()
    return data


def _read_contents(entry: Any, shape: Dims, charge: Charge) -> InferTensor:
    """Read an input whose elements are in the typed fields of its `contents`."""
    name = entry.name
    datatype = entry.datatype
    field = _CONTENTS_FIELDS.get(datatype)
    if not field:
        raise InvalidRequest(f"The input {name!r} is {datatype}, which can be sent only in raw_input_contents.")
    values = getattr(entry.contents, field)
    count = prod(shape)
    if len(values) != count:
        raise InvalidRequest(f"The shape {list(shape)} of the input {name!r} takes {count} {field}, not {len(values)}.")
    if datatype == "BYTES":
        charge.grow(entry.contents.ByteSize() + 2 * count)
        return from_strings(values, shape)
    charge.grow(count * DTYPES[datatype].itemsize)
    try:
        return from_array(np.fromiter(values, DTYPES[datatype], count)).reshaped(shape)
    except OverflowError as error:
        raise InvalidRequest(f"The data of the input {name!r} is not all {datatype}: {error}.") from None


def _read_varint(data: bytes | bytearray, start: int) -> tuple[int, int]:
    """Return a varint, and the index just past it."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise _malformed()


def _malformed() -> ForebayError:
    return InvalidRequest("The request is not a valid protobuf message of its kind. Check the client.")
