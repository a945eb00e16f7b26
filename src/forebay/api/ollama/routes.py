"""The table of Ollama's routes."""

from forebay.api.ollama import answers, embeddings, models, requests, schemas
from forebay.api.ollama.protocol import OLLAMA
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import LLM_REQUEST, ModelApi, json_post
from forebay.api.transport.http.responses import NDJSON
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import Operation, Route

_BRIEF = {"options": {"num_predict": 8}, "stream": False}
ROUTES: list[HttpRoute[ModelApi]] = [
    json_post(
        "/api/chat",
        answers.chat,
        AccessLevel.WORK,
        OLLAMA,
        Operation(
            "Reply to a chat",
            schemas.OllamaChatResult,
            requests.OllamaChat,
            media_types=(NDJSON,),
            example={"messages": [{"role": "user", "content": "Hello"}]} | _BRIEF,
        ),
        span_name=LLM_REQUEST,
        answer_early=answers.unload_if_asked,
    ),
    json_post(
        "/api/generate",
        answers.generate,
        AccessLevel.WORK,
        OLLAMA,
        Operation(
            "Reply to a prompt",
            schemas.OllamaGenerateResult,
            requests.OllamaGenerate,
            media_types=(NDJSON,),
            example={"prompt": "Hello"} | _BRIEF,
        ),
        span_name=LLM_REQUEST,
        answer_early=answers.unload_if_asked,
    ),
    json_post(
        "/api/embed",
        embeddings.embed,
        AccessLevel.WORK,
        OLLAMA,
        Operation("Embed texts", schemas.OllamaEmbedResult, requests.OllamaEmbed, example={"input": "Hello"}),
        span_name=LLM_REQUEST,
        tasks=("embedding",),
    ),
    json_post(
        "/api/embeddings",
        embeddings.embed_one,
        AccessLevel.WORK,
        OLLAMA,
        Operation("Embed a text", schemas.OllamaEmbeddingsResult, requests.OllamaEmbeddings, example={"prompt": "Hi"}),
        span_name=LLM_REQUEST,
        tasks=("embedding",),
    ),
    json_post(
        "/api/show",
        models.show,
        AccessLevel.WORK,
        OLLAMA,
        Operation("Load and describe a model", schemas.OllamaShowResult, requests.OllamaShow),
    ),
    Route("GET", "/api/tags", models.list_tags, AccessLevel.READ, OLLAMA, Operation("List models", schemas.OllamaTags)),
    Route(
        "GET",
        "/api/ps",
        models.list_loaded,
        AccessLevel.READ,
        OLLAMA,
        Operation("List the loaded models", schemas.OllamaProcesses),
    ),
    Route(
        "GET",
        "/api/version",
        models.version,
        AccessLevel.READ,
        OLLAMA,
        Operation("The version of Ollama whose API is served", schemas.OllamaVersion),
    ),
]
