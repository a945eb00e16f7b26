"""The reading of HTTP request bodies. Each has a charge that grows before the memory that it stands for does."""

import asyncio
from dataclasses import dataclass
from math import prod
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Scope

from forebay.api.kserve.inference import MAX_METADATA_BYTES, METADATA_EXPANSION, Inference
from forebay.api.kserve.json_data import read_data
from forebay.api.kserve.shared_tensors import REGION_PARAMETER
from forebay.api.transport.http import bodies
from forebay.api.transport.http.heads import once_per_head
from forebay.api.transport.inflater import Inflater
from forebay.memory.accounts import Charge
from forebay.memory.limits import RAISE_REQUEST_SIZE
from forebay.pipelines.signature import MAX_STRINGS, Dims, Signature, TensorSpec
from forebay.pipelines.tensors import DTYPES, Blob, InferTensor, Parameters, data_size, from_strings
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

T = TypeVar("T")
JSON_LENGTH_HEADER = "inference-header-content-length"
Scalar = bool | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float | str
OBJECT_BYTES = 256
"""An object or a key takes this much once it is decoded, if its values stay as JSON."""
MAX_KEPT_JSON = 1 << 10
"""The layout of this much JSON fits in the charge of the connection that keeps it."""
MAX_SMALL_JSON = 4 << 10
"""JSON up to this size is charged as if it were all metadata, which spares a pass to measure its tensors' data."""


class Input(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Raw = msgspec.field(default_factory=Raw)  # A plain default would have to be JSON, for the schema.
    parameters: dict[str, Scalar] | None = None


class RequestedOutput(msgspec.Struct, forbid_unknown_fields=True):
    """Clients that copy it from the metadata send its datatype and shape too, which ask for nothing."""

    name: str
    parameters: dict[str, Scalar] | None = None
    datatype: str | None = None
    shape: tuple[int, ...] | None = None


class Infer(msgspec.Struct):
    inputs: list[Input]
    id: str | None = None
    parameters: dict[str, Scalar] | None = None
    outputs: list[RequestedOutput] | None = None


_INFER_DECODER = msgspec.json.Decoder(Infer)


class _InputData(msgspec.Struct, gc=False):
    data: Raw = Raw()


class _InferData(msgspec.Struct):
    """The data of an `Infer` alone. Decoding this shows how much of a body is metadata, without decoding that."""

    inputs: list[_InputData]


class _BodyHeaders(NamedTuple):
    encoding: str
    length: int


def _read_body_headers(scope: Scope) -> _BodyHeaders:
    headers = Headers(scope=scope)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise ForebayError(
            f"The Content-Encoding {quoted(encoding)} is not implemented. Use gzip or deflate.",
            code=Code.UNSUPPORTED_ENCODING,
        )
    return _BodyHeaders(encoding, int(headers.get("content-length", 0)))


async def receive_body(
    request: Request, charge: Charge, max_bytes: int, timeout: float, remedy: str = RAISE_REQUEST_SIZE
) -> bytearray:
    """Receive and inflate a body. The limit holds both for what is sent and for what that inflates to."""
    encoding, declared = once_per_head(request.scope, _read_body_headers)
    arrived = bodies.take_arrived(request) if encoding == "identity" else None
    if arrived is not None:
        bodies.check_length(len(arrived), max_bytes, remedy)
        charge.grow(len(arrived))
        return bytearray(arrived)
    bodies.check_length(declared, max_bytes, remedy)
    charge.check(declared)
    body = bytearray()

    def append(piece: bytes) -> None:
        bodies.check_length(len(body) + len(piece), max_bytes, remedy)
        if piece:
            charge.grow(len(piece))
            body.extend(piece)

    if encoding == "identity":
        async for piece in bodies.pieces(request, max_bytes, timeout, remedy):
            append(piece)
        return body
    inflater = Inflater(encoding)
    async for piece in bodies.pieces(request, max_bytes, timeout, remedy):
        for plain in inflater.feed(piece):
            append(plain)
            await asyncio.sleep(0)
    inflater.finish()
    return body


async def read_control(body: bytearray, body_type: type[T], charge: Charge) -> T:
    """Decode the body of a call that is not inference. An empty body is an empty object."""
    containers, value_bytes = bodies.weigh(body)
    if containers > bodies.MAX_CONTAINERS:
        raise InvalidRequest(f"The request body has over {bodies.MAX_CONTAINERS} arrays and objects. Send less.")
    narrow = body.isascii() and b"\\u" not in body  # One emoji makes every character of a string 4 bytes.
    charge.grow(value_bytes + len(body) * (2 if narrow else 5))
    return await bodies.decode(body.strip() or b"{}", body_type, explain=True)


@dataclass(frozen=True, slots=True)
class _Layout:
    """The result of reading a body whose inputs are all binary. It holds for any such body with the same JSON."""

    signature: Signature
    json: bytes
    body_length: int
    inputs: list[tuple[str, str, Dims, slice]]
    """Each input's name, datatype, shape and place in the body."""
    parameters: Parameters
    requested_outputs: dict[str, int]
    binary_outputs: set[str]


class InferReader:
    """Reads the bodies of the requests that have one head. JSON that repeats the last body's is not read again."""

    def __init__(self, json_length_header: str | None) -> None:
        self._json_length_header = json_length_header
        self._layout: _Layout | None = None

    async def read(self, inference: Inference, body: bytearray) -> set[str]:
        """Fill in an inference, and return the outputs that are to be binary. Binary inputs stay in the body."""
        layout = self._layout
        same_model = layout and layout.signature is inference.model.signature
        if not (layout and same_model and layout.body_length == len(body) and body.startswith(layout.json)):
            return await self._read_anew(inference, body)
        inference.charge_metadata(len(layout.json))
        view = memoryview(body)
        for name, datatype, shape, place in layout.inputs:
            inference.inputs[name] = InferTensor(datatype, shape, Blob(view[place]))
        inference.parameters = layout.parameters.copy()
        inference.requested_outputs = layout.requested_outputs
        return layout.binary_outputs

    async def _read_anew(self, inference: Inference, body: bytearray) -> set[str]:
        binary_outputs = await _read_infer(inference, body, self._json_length_header)
        json_length = int(self._json_length_header or 0)
        all_binary = json_length + data_size(inference.inputs) == len(body) > json_length
        self._layout = None
        # A request with an id is seldom repeated, and a region of shared memory has to be looked up every time.
        if all_binary and 0 < json_length <= MAX_KEPT_JSON and not (inference.id or inference.shared):
            inputs = []
            start = json_length
            for name, tensor in inference.inputs.items():
                inputs.append((name, tensor.datatype, tensor.shape, slice(start, start + tensor.blob.size)))
                start += tensor.blob.size
            self._layout = _Layout(
                signature=inference.model.signature,
                json=bytes(body[:json_length]),
                body_length=len(body),
                inputs=inputs,
                parameters=inference.parameters.copy(),
                requested_outputs=inference.requested_outputs,
                binary_outputs=binary_outputs,
            )
        return binary_outputs


async def _read_infer(inference: Inference, body: bytearray, json_length_header: str | None) -> set[str]:
    json_length = len(body)
    if json_length_header is not None:
        json_length = _read_json_length(json_length_header, len(body))
        if not json_length:
            return _read_sole_input(inference, body)
    json = memoryview(body)[:json_length]
    data_length = 0
    if json_length > MAX_SMALL_JSON:
        inference.charge.check(OBJECT_BYTES * body.count(b"{", 0, json_length))
        measured = await _decode(inference, json, _InferData, explain=False)
        data_length = sum(len(entry.data) for entry in measured.inputs)
        del measured  # It has no lasting charge.
    inference.charge_metadata(json_length - data_length)
    try:
        given = _INFER_DECODER.decode(json)
    except (msgspec.DecodeError, UnicodeDecodeError):  # This is slower, but mends what it can and explains the rest.
        given = await _decode(inference, json, Infer, explain=not data_length)
    binary_data = memoryview(body)[json_length:]
    for entry in given.inputs:
        binary_data = await _read_input(inference, entry, binary_data)
    if binary_data:
        raise InvalidRequest(
            f"The body has {len(binary_data)} bytes that belong to no input. Check each binary_data_size."
        )
    if json_length == len(body):  # No input refers to the body, so it is about to be freed.
        inference.charge.resize(inference.charge.size - json_length)
    inference.id = given.id or ""
    inference.parameters = given.parameters or {}
    return _read_requested_outputs(inference, given.outputs or [])


async def read_generate(inference: Inference, body: bytearray) -> None:
    """Fill in an inference. A key that names an input is a tensor, and any other is a parameter."""
    inference.charge.check(OBJECT_BYTES * body.count(b":"))
    given = await _decode(inference, body, dict[str, Raw], explain=len(body) * METADATA_EXPANSION < MAX_METADATA_BYTES)
    try:
        nested = msgspec.json.decode(given.pop("parameters", b"null"), type=dict[str, Raw] | None) or {}
    except msgspec.ValidationError:
        raise InvalidRequest("parameters must be an object.") from None
    twice = given.keys() & nested.keys()
    if twice:
        raise InvalidRequest(f"The request has {quoted(min(twice))} twice, in parameters and outside. Send it once.")
    given |= nested
    specs = inference.model.signature.inputs
    inference.charge_metadata(len(body) - sum(len(given[name]) for name in specs if name in given))
    for name, value in given.items():
        if bytes(memoryview(value)[:4]) == b"null":
            continue
        if name in specs:
            await _read_shapeless_input(inference, name, specs[name], value)
            continue
        try:
            inference.parameters[name] = msgspec.json.decode(value, type=Scalar)
        except ValueError:
            raise InvalidRequest(
                f"{quoted(name)} is not one of the model's inputs, which are {', '.join(specs)}, so it is a parameter "
                "and must be a string, a number or a boolean."
            ) from None
    inference.id = str(inference.parameters.pop("id", ""))
    inference.charge.resize(inference.charge.size - len(body))


async def _decode(inference: Inference, json: bytearray | memoryview, body_type: type[T], explain: bool) -> T:
    try:
        return await bodies.decode(json, body_type, explain)
    except InvalidRequest:
        inference.records_errors = False  # A body that cannot be decoded is no request to the model.
        raise


def _read_json_length(header: str, body_length: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be a number from 0 to the body's length, {body_length}."
        )
    return int(header)


async def _read_input(inference: Inference, entry: Input, binary_data: memoryview) -> memoryview:
    """Add one input to an inference, and return what is left of the binary data."""
    name = entry.name
    parameters = entry.parameters or {}
    if REGION_PARAMETER in parameters:
        if entry.data or "binary_data_size" in parameters:
            raise InvalidRequest(f"The input {quoted(name)} has both data and shared memory. Give one.")
        inference.add_shared_input(name, entry.datatype, entry.shape, parameters)
        return binary_data
    size = parameters.pop("binary_data_size", None)
    if size is not None and type(size) is not int:
        raise InvalidRequest(f"The binary_data_size of the input {quoted(name)} must be a whole number.")
    inference.check_input(name, entry.datatype, entry.shape, size, parameters)
    if (size is None) == (not entry.data):
        raise InvalidRequest(f"The input {name!r} must have either data or a binary_data_size.")
    if size is None:
        needed = prod(entry.shape)
        blob, count = await read_data(entry.data, name, entry.datatype, needed, inference.charge)
        if count != needed:
            found = "more" if count > needed else count
            raise InvalidRequest(
                f"The shape {list(entry.shape)} of the input {name!r} takes {needed} elements, not {found}."
            )
    elif size > len(binary_data):
        raise InvalidRequest(
            f"The input {name!r} has a binary_data_size of {size}, but the body has {len(binary_data)} bytes left."
        )
    else:
        blob = Blob(binary_data[:size])
        binary_data = binary_data[size:]
    inference.inputs[name] = InferTensor(entry.datatype, entry.shape, blob)
    return binary_data


async def _read_shapeless_input(inference: Inference, name: str, spec: TensorSpec, data: Raw) -> None:
    max_count = MAX_STRINGS if spec.datatype == "BYTES" else len(data)
    blob, count = await read_data(data, name, spec.datatype, max_count, inference.charge)
    shape = _shape_for(name, spec, count)
    inference.check_input(name, spec.datatype, shape, None, ())
    inference.inputs[name] = InferTensor(spec.datatype, shape, blob)


def _read_sole_input(inference: Inference, body: bytearray) -> set[str]:
    """Take a body that has no JSON as one row of the model's only input. Every output is then binary."""
    signature = inference.model.signature
    if len(signature.inputs) != 1:
        raise InvalidRequest(
            f"A body with no JSON is for a model with one input, and this has {len(signature.inputs)}."
        )
    [(name, spec)] = signature.inputs.items()
    inference.charge_metadata(0)
    if spec.datatype == "BYTES":
        inference.charge.check(len(body))
        inference.inputs[name] = from_strings([body], _shape_for(name, spec, 1))
    else:
        shape = _shape_for(name, spec, len(body) // DTYPES[spec.datatype].itemsize)
        inference.inputs[name] = InferTensor(spec.datatype, shape, Blob(body))
    return set(signature.outputs)


def _read_requested_outputs(inference: Inference, outputs: list[RequestedOutput]) -> set[str]:
    """Add the outputs to an inference, and return those that are to be binary."""
    binary_by_default = _pop_switch(inference.parameters, "binary_data_output", default=False)
    binary = set(inference.model.signature.outputs) if binary_by_default and not outputs else set()
    for output in outputs:
        parameters = output.parameters or {}
        if _pop_switch(parameters, "binary_data", binary_by_default) and REGION_PARAMETER not in parameters:
            binary.add(output.name)
        inference.request_output(output.name, parameters)
    return binary


def _shape_for(name: str, spec: TensorSpec, count: int) -> Dims:
    """Choose a shape for so many elements. The innermost free axis takes them, and any other free axis is 1."""
    shape = [1 if size == -1 else size for size in spec.shape]
    free_axes = [axis for axis, size in enumerate(spec.shape) if size == -1]
    if free_axes:
        shape[free_axes[-1]] = count // prod(shape)
    if prod(shape) != count:
        raise InvalidRequest(
            f"The input {name!r} has {count} elements, which cannot fill its shape, {list(spec.shape)}."
        )
    return tuple(shape)


def _pop_switch(parameters: dict[str, Scalar], name: str, default: bool) -> bool:
    value = parameters.pop(name, default)
    if not isinstance(value, bool):
        raise InvalidRequest(f"The parameter {name} must be true or false.")
    return value
