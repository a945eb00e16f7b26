"""Visits to the repository's models that keep something between requests: a sequence's state, or a cached response."""

import itertools

import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.soak.client import SoakClient, check
from benchmarks.soak.visitor import Json, Visit, Visitor, may_be_absent


class RepositoryVisits(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self._sequence_ids = itertools.count(1)
        self.requests: list[Visit] = [self.sequence, self.cached_response]

    async def sequence(self, client: SoakClient) -> None:
        """A third of the sequences are abandoned without their end, and the server must drop them."""
        model = self._model("total")
        values = [self._chance.randrange(1000) for _ in range(self._chance.randint(1, 6))]
        flags = {"sequence_id": next(self._sequence_ids), "sequence_start": False, "sequence_end": False}
        parameters = [flags.copy() for _ in values]
        parameters[0]["sequence_start"] = True
        parameters[-1]["sequence_end"] = self._pick(True, True, False)
        steps = list(zip(values, parameters, strict=True))
        with may_be_absent(model):
            if self._pick(True, False):
                totals = [(await _infer(client, model, [value], flags))[0] for value, flags in steps]
            else:
                answers = await client.stream_infer([_grpc_step(model, *step) for step in steps])
                totals = [np.frombuffer(answer.raw_output_contents[0], np.float32)[0] for answer in answers]
            check(totals == list(itertools.accumulate(values)), "a wrong state")

    async def cached_response(self, client: SoakClient) -> None:
        """The second request is a hit, unless a reload empties the cache before it."""
        model = self._model("negate")
        values = [self._chance.randrange(10)] * self._pick(1, 2000)
        with may_be_absent(model):
            for _ in range(2):
                check(await _infer(client, model, values, {}) == [-value for value in values], "a wrong tensor")


async def _infer(client: SoakClient, model: str, values: list[int], parameters: Json) -> list[float]:
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, len(values)], "data": values}
    answer = await client.post(f"/v2/models/{model}/infer", {"inputs": [tensor], "parameters": parameters})
    return answer["outputs"][0]["data"]


def _grpc_step(model: str, value: int, flags: Json) -> service_pb2.ModelInferRequest:
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [value]}}
    parameters = {name: {"int64_param" if name == "sequence_id" else "bool_param": flags[name]} for name in flags}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], parameters=parameters)
