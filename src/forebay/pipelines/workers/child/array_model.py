"""The base of ONNX and PyTorch models, which map arrays to arrays. A batch's requests are joined into one run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.pipelines.tensors import ErrorInfo, InferTensor, from_array
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.connection import WorkerError
from forebay.runtime.errors import Code, ForebayError

Arrays = dict[str, NDArray[Any]]


class ArrayModel(ABC):
    checks_health = False

    @abstractmethod
    def _run(self, feed: Arrays, names: list[str]) -> Arrays:
        """Return the named outputs. An array of strings holds `str` objects."""

    def execute(self, batch: list[wire.Work], next_phase: Callable[[], None]) -> list[wire.WorkResponse]:
        responses = []
        valid = []
        feeds = []
        for work in batch:
            try:
                feeds.append({name: _array(tensor) for name, tensor in work.inputs.items()})
                valid.append(work)
            except ForebayError as error:
                responses.append(wire.error_response(work.key, ErrorInfo.of(error)))
        if not valid:
            return responses
        feed = _join(feeds)
        names = list(dict.fromkeys(name for work in valid for name in work.requested_outputs))
        next_phase()
        results = self._run(feed, names)
        next_phase()
        for work, arrays in zip(valid, _split(results, feeds), strict=True):
            outputs = {name: from_array(arrays[name]) for name in work.requested_outputs}
            responses.append(wire.WorkResponse(work.key, outputs, {}))
        return responses

    def healthy(self) -> bool:
        return True


def sequence_tensors(config: dict[str, Any], side: str) -> list[str]:
    """Return the names of the inputs or outputs that the sequence batcher handles, and that clients need not see."""
    batching = config.get("sequence_batching", {})
    controls = batching.get("control_input", []) if side == "input" else []
    return [control["name"] for control in controls] + [state[f"{side}_name"] for state in batching.get("state", [])]


def _join(feeds: list[Arrays]) -> Arrays:
    if len(feeds) == 1:
        return feeds[0]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def _split(results: Arrays, feeds: list[Arrays]) -> list[Arrays]:
    """Give each request the rows of the results that came from its own feed."""
    if len(feeds) == 1:
        return [results]
    offsets = [0, *accumulate(len(next(iter(feed.values()))) for feed in feeds)]
    if any(result.shape[:1] != (offsets[-1],) for result in results.values()):
        raise WorkerError("An output's first axis is not the batch. Set max_batch_size to 0.", code=Code.INTERNAL)
    return [{name: result[start:stop] for name, result in results.items()} for start, stop in pairwise(offsets)]


def _array(tensor: InferTensor) -> NDArray[Any]:
    if tensor.datatype != "BYTES":
        return tensor.array()
    try:
        return np.array([string.decode() for string in tensor.strings()], object).reshape(tensor.shape)
    except UnicodeDecodeError:
        raise WorkerError("This model's strings must be UTF-8. Send them so.") from None
