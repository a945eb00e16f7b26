"""/api/embed, and the older /api/embeddings. With no text, each only loads its model."""

from contextlib import ExitStack

from forebay.api.ollama.answers import nanoseconds
from forebay.api.ollama.requests import OllamaEmbed, OllamaEmbeddings
from forebay.api.transport.http.json_post import Answer
from forebay.api.transport.http.responses import Items
from forebay.api.transport.routes import Json
from forebay.serving import retrieval
from forebay.serving.request import ModelRequest, Pooling, Quirks
from forebay.serving.service import ModelService


async def embed(service: ModelService, body: OllamaEmbed, held: ExitStack) -> Answer | Json:
    model = body.model or service.name
    if not body.input:
        return {"model": model, "embeddings": []}
    texts = [body.input] if isinstance(body.input, str) else body.input
    request = _request(service, texts, "input", truncate=body.truncate is not False)
    result = await retrieval.embed(service, request, dimensions=body.dimensions or None, normalize=True)
    held.enter_context(result.generation)
    return EmbedAnswer(model, result)


async def embed_one(service: ModelService, body: OllamaEmbeddings, held: ExitStack) -> Answer | Json:
    if not body.prompt:
        return {"embedding": []}
    result = await retrieval.embed(service, _request(service, [body.prompt], "prompt", truncate=True))
    held.enter_context(result.generation)
    return OneEmbeddingAnswer(result)


def _request(service: ModelService, texts: list[str], field: str, truncate: bool) -> ModelRequest:
    truncate_to = service.limits.max_model_len if truncate else None
    quirks = Quirks(input_field=field, truncation_setting="truncate to true")
    return ModelRequest(inputs=texts, task=Pooling(), truncate_to=truncate_to, quirks=quirks)


class EmbedAnswer(Answer):
    def __init__(self, model: str, result: retrieval.Embeddings) -> None:
        self.generation = result.generation
        self._model = model
        self._result = result

    def whole(self) -> Json:
        outputs = self.generation.outputs
        return {
            "model": self._model,
            "embeddings": Items(vector.tolist() for vector in self._result.vectors()),
            "prompt_eval_count": self._result.tokens,
            "total_duration": nanoseconds(outputs[0].arrived_at, max(output.last_token_at for output in outputs)),
        }


class OneEmbeddingAnswer(Answer):
    def __init__(self, result: retrieval.Embeddings) -> None:
        self.generation = result.generation
        self._result = result

    def whole(self) -> Json:
        [vector] = self._result.vectors()
        return {"embedding": vector.tolist()}
