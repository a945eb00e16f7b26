"""The `options` of a request, and their translation to `Sampling`."""

import sys
from typing import Any

from msgspec import Struct

from forebay.api.openai.fields import refuse, refuse_penalty_window
from forebay.serving.sampling import Sampling


class OllamaOptions(Struct):
    """Other options are ignored. They say how to load a model, such as num_ctx, or tune a sampler that is refused."""

    num_predict: int | float | None = None
    temperature: float | None = None
    top_k: int | float | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | float | None = None
    stop: list[str] | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | float | None = None
    penalize_newline: bool | None = None
    mirostat: float | None = None
    tfs_z: float | None = None

    def to_sampling(self, logprobs: int | None, lora: str | None) -> Sampling:
        refuse("options.mirostat", self.mirostat, 0)
        refuse("options.tfs_z", self.tfs_z, 1)
        max_tokens = _whole(self.num_predict)
        settings = {
            "max_tokens": max_tokens if max_tokens is None or max_tokens > 0 else sys.maxsize,
            "temperature": self.temperature,
            "top_k": _whole(self.top_k),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "typical_p": self.typical_p,
            "seed": _whole(self.seed),
            "stop": [stop for stop in self.stop or () if stop],
            **self._penalties(),
        }
        given = {name: value for name, value in settings.items() if value is not None}
        return Sampling(**given, logprobs=logprobs, lora=lora)

    def _penalties(self) -> dict[str, Any]:
        if self.repeat_last_n == 0:  # An empty window turns the penalties off, the model's own too.
            return {"repetition_penalty": 1}
        if self.repeat_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty:
            refuse("options.penalize_newline", self.penalize_newline, True)
            refuse_penalty_window("options.repeat_last_n", self.repeat_last_n)
        return {
            "repetition_penalty": self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }


def _whole(number: float | None) -> int | None:
    """Ollama takes 40.0 for 40, and some clients send that."""
    return None if number is None else int(number)
