"""The answers to inference over HTTP. A large one is made from its tensors piece by piece, as it is sent."""

import asyncio
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain

from msgspec import Raw
from starlette.types import Send

from forebay.api.kserve.http_requests import JSON_LENGTH_HEADER
from forebay.api.kserve.inference import Inference
from forebay.api.kserve.json_data import check_utf8, write_data
from forebay.api.transport.http.responses import encode, json_parts, send_parts, send_whole
from forebay.api.transport.routes import Json
from forebay.pipelines.request import InferResponse
from forebay.pipelines.tensors import Blob, InferTensor, Tensors

SLICE_BYTES = 24 << 10
MIN_PIECEWISE_BYTES = 1 << 10
"""An answer with less data than this is made at once, and is not worth compressing."""
PARTS_PER_YIELD = 64
_WINDOW_BITS = {"gzip": 16 + 12, "deflate": 12}
"""A small window keeps a compressor within its connection's charge."""
_ZERO_QUALITY = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")
_JSON_LENGTH_HEADER = JSON_LENGTH_HEADER.encode()
Parts = Iterable[bytes | memoryview]


async def send_infer_answer(
    send: Send, inference: Inference, response: InferResponse, binary_outputs: Collection[str], encoding: str | None
) -> None:
    """Send the JSON, followed by the data of the outputs that are to be binary."""
    outputs = inference.take_outputs(response)
    size = 0
    blobs = []
    for name, tensor in outputs.items():
        size += tensor.blob.size
        if name in binary_outputs:
            blobs.append(tensor.blob)
        elif not (inference.shared and name in inference.shared.outputs):
            check_utf8(name, tensor)
    if size < MIN_PIECEWISE_BYTES:
        json = encode(_infer_content(inference, response, outputs, binary_outputs, _whole_data))
        headers = _infer_headers(len(json) if blobs else None)
        return await send_whole(send, b"".join([json, *map(Blob.view, blobs)]), headers)

    def write_json() -> Parts:
        content = _infer_content(inference, response, outputs, binary_outputs, write_data)
        return [encode(content)] if all_binary else json_parts(content)

    all_binary = len(blobs) == len(outputs)
    parts = write_json()
    headers = _infer_headers(None)
    if blobs:  # The JSON's length goes in a header. JSON with data in it is written twice, rather than kept whole.
        json_length = await _measure(parts if all_binary else write_json())
        headers = _infer_headers(json_length)
        headers[b"content-length"] = b"%d" % (json_length + sum(blob.size for blob in blobs))
        parts = chain(parts, _slices(blobs))
    if encoding:
        headers.pop(b"content-length", None)
        headers[b"content-encoding"] = encoding.encode()
        parts = _compress(parts, encoding)
    return await send_parts(send, parts, headers)


def generate_answer(inference: Inference, response: InferResponse) -> Json:
    outputs = inference.take_outputs(response)
    for name, tensor in outputs.items():
        check_utf8(name, tensor)
    data = {name: write_data(tensor, unwrap_single=True) for name, tensor in outputs.items()}
    return response.parameters | _identity(inference) | data


def _identity(inference: Inference) -> Json:
    model = {"model_name": inference.model.name, "model_version": str(inference.model.version)}
    return {"id": inference.id} | model if inference.id else model


def _infer_content(
    inference: Inference,
    response: InferResponse,
    outputs: Tensors,
    binary_outputs: Collection[str],
    write: Callable[[InferTensor], object],
) -> Json:
    content = _identity(inference)
    if response.parameters:
        content["parameters"] = response.parameters
    content["outputs"] = []
    for name, tensor in outputs.items():
        entry: Json = {"name": name, "datatype": tensor.datatype, "shape": tensor.shape}
        if name in binary_outputs:
            entry["parameters"] = {"binary_data_size": tensor.blob.size}
        elif not (inference.shared and name in inference.shared.outputs):
            entry["data"] = write(tensor)
        content["outputs"].append(entry)
    return content


def _infer_headers(json_length: int | None) -> dict[bytes, bytes]:
    """The JSON's length is given if binary data follows it."""
    if json_length is None:
        return {b"content-type": b"application/json"}
    return {b"content-type": b"application/octet-stream", _JSON_LENGTH_HEADER: b"%d" % json_length}


def _whole_data(tensor: InferTensor) -> Raw:
    return Raw(b"".join(write_data(tensor).parts))


def _slices(blobs: list[Blob]) -> Iterator[memoryview]:
    for blob in blobs:
        view = blob.view()
        for start in range(0, len(view), SLICE_BYTES):
            yield view[start : start + SLICE_BYTES]


async def _measure(parts: Parts) -> int:
    length = 0
    for count, part in enumerate(parts, 1):
        length += len(part)
        if count % PARTS_PER_YIELD == 0:
            await asyncio.sleep(0)
    return length


def choose_encoding(accepted_encodings: str) -> str | None:
    for offer in accepted_encodings.lower().split(","):
        name, _, quality = offer.partition(";")
        if name.strip() in _WINDOW_BITS and not _ZERO_QUALITY.fullmatch(quality):
            return name.strip()
    return None


def _compress(parts: Parts, encoding: str) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=_WINDOW_BITS[encoding], memLevel=4)
    yield from map(compressor.compress, parts)
    yield compressor.flush()
