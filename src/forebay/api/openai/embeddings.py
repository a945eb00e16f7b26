"""/v1/embeddings."""

import base64
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from forebay.api.openai.fields import convert, refuse
from forebay.api.openai.unimplemented import Body
from forebay.api.transport.http.json_post import Answer
from forebay.api.transport.http.responses import Items
from forebay.api.transport.routes import Json
from forebay.runtime.errors import InvalidRequest
from forebay.serving import retrieval
from forebay.serving.generation import Generation
from forebay.serving.request import ModelInput, ModelRequest, Pooling, Quirks
from forebay.serving.service import ModelService


class Embed(Body, kw_only=True):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    prompt_name: str | None = None
    normalize: bool | None = None
    truncation_side: Any = None
    use_activation: Any = None
    embed_dtype: Any = None
    endianness: Any = None

    def refuse_unimplemented(self) -> None:
        refuse("truncation_side", self.truncation_side, "right")
        refuse("embed_dtype", self.embed_dtype, "float32")
        refuse("endianness", self.endianness, "native", "little")
        refuse("use_activation", self.use_activation, True)


def read_inputs(given: str | list[Any], field: str) -> list[ModelInput]:
    """Read one input or a list of inputs, which are all texts or all lists of ids."""
    batch = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    inputs: list[ModelInput] = convert(batch, list[str] if isinstance(batch[0], str) else list[list[int]], field)
    return inputs


def read_truncation(truncate_prompt_tokens: int | None, service: ModelService) -> int | None:
    if truncate_prompt_tokens == 0:
        raise InvalidRequest("truncate_prompt_tokens is 0. Give a length, or -1.", "truncate_prompt_tokens")
    return service.limits.max_model_len if truncate_prompt_tokens == -1 else truncate_prompt_tokens


async def embed(service: ModelService, body: Embed, held: ExitStack) -> Answer:
    request = ModelRequest(
        inputs=read_inputs(body.input, "input"),
        task=Pooling(body.priority or 0, prompt_name=body.prompt_name),
        add_special_tokens=body.add_special_tokens is not False,
        truncate_to=read_truncation(body.truncate_prompt_tokens, service),
        quirks=Quirks(input_field="input"),
    )
    embeddings = await retrieval.embed(service, request, body.dimensions, body.normalize)
    generation = held.enter_context(embeddings.generation)
    return EmbeddingAnswer(service.name, generation, embeddings, body.encoding_format == "base64")


@dataclass
class EmbeddingAnswer(Answer):
    model: str
    generation: Generation
    embeddings: retrieval.Embeddings
    as_base64: bool

    def whole(self) -> Json:
        return {"object": "list", "model": self.model, "data": Items(self._data()), "usage": usage(self.embeddings)}

    def _data(self) -> Iterator[Json]:
        for index, vector in enumerate(self.embeddings.vectors()):
            embedding = base64.b64encode(vector.tobytes()).decode() if self.as_base64 else vector.tolist()
            yield {"object": "embedding", "index": index, "embedding": embedding}


def usage(result: retrieval.Pooled) -> Json:
    tokens = result.tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}
