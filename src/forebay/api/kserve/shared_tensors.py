"""The inputs and outputs of one request that are in the client's shared memory, and not in the message."""

import asyncio
from collections.abc import Mapping
from typing import Any

from forebay.memory.accounts import Charge
from forebay.pipelines.regions import RegionRegistry, RegionSlice
from forebay.pipelines.request import InferResponse
from forebay.pipelines.signature import Dims
from forebay.pipelines.tensors import MAX_INLINE_BYTES, Blob, InferTensor, Tensors, data_size
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

REGION_PARAMETER = "shared_memory_region"
SIZE_PARAMETER = "shared_memory_byte_size"
OFFSET_PARAMETER = "shared_memory_offset"
SHARED_PARAMETERS = frozenset((REGION_PARAMETER, SIZE_PARAMETER, OFFSET_PARAMETER))


def no_cuda_memory() -> ForebayError:
    return ForebayError(
        "Forebay does not implement CUDA shared memory. Use system shared memory, or send tensors in the request.",
        code=Code.UNSUPPORTED,
    )


def find_slice(regions: RegionRegistry, tensor_name: str, parameters: Mapping[str, Any]) -> RegionSlice:
    """Return the place that a tensor's parameters name."""
    name = parameters.get(REGION_PARAMETER)
    size = parameters.get(SIZE_PARAMETER)
    offset = parameters.get(OFFSET_PARAMETER, 0)
    if type(name) is not str or type(size) is not int or type(offset) is not int:
        raise InvalidRequest(
            f"The tensor {quoted(tensor_name)} needs a name in {REGION_PARAMETER}, and whole numbers in "
            f"{SIZE_PARAMETER} and in any {OFFSET_PARAMETER}."
        )
    return RegionSlice(regions.find(name), offset, size)


class SharedTensors:
    def __init__(self) -> None:
        self.inputs: dict[str, tuple[str, Dims, RegionSlice]] = {}
        self.outputs: dict[str, RegionSlice] = {}

    async def read_inputs(self, charge: Charge) -> Tensors:
        """Copy the inputs out of their regions."""

        def read() -> Tensors:
            return {name: InferTensor(kind, shape, place.read()) for name, (kind, shape, place) in self.inputs.items()}

        size = sum(place.size for _, _, place in self.inputs.values())
        charge.grow(size)
        if size <= MAX_INLINE_BYTES:
            return read()
        copying = asyncio.get_running_loop().run_in_executor(None, read)
        try:
            return await asyncio.shield(copying)
        except asyncio.CancelledError:  # The thread goes on, so its memory must stay charged after the client has left.
            held = charge.account.force(size)
            copying.add_done_callback(lambda _: held.release())
            raise

    async def write_outputs(self, response: InferResponse) -> None:
        """Copy outputs into their regions, and leave them in the response with no data. Raise if it is an error."""

        def write() -> None:
            for name, tensor in tensors.items():
                self.outputs[name].write(tensor.blob)

        tensors = {name: tensor for name, tensor in response.check().outputs.items() if name in self.outputs}
        for name, tensor in tensors.items():
            if tensor.blob.size > self.outputs[name].size:
                raise InvalidRequest(
                    f"The shared memory size specified with the request for output {name!r} "
                    f"({self.outputs[name].size} bytes) should be at least {tensor.blob.size} bytes to hold the results"
                )
        if data_size(tensors) <= MAX_INLINE_BYTES:
            write()
        else:
            await asyncio.to_thread(write)
        response.outputs |= {name: InferTensor(each.datatype, each.shape, Blob()) for name, each in tensors.items()}
