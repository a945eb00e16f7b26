"""One greedy chat in each of the four chat APIs, which must all give the same text."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.soak.visitor import Json

MAX_TOKENS = 8


class ChatApi(NamedTuple):
    path: str
    fields: Callable[[str, list[str]], Json]
    """Takes the user's text and the images, in base64."""
    text: Callable[[Json], str]
    streamed_text: Callable[[Json], str | None]

    def request(self, model: str, text: str, images: list[bytes], stream: bool = False) -> tuple[str, Json]:
        encoded = [base64.b64encode(image).decode() for image in images]
        return self.path, {"model": model, "stream": stream} | self.fields(text, encoded)

    def read(self, answer: Any) -> str:
        if isinstance(answer, list):
            return "".join(self.streamed_text(event) or "" for event in answer).strip()
        return self.text(answer).strip()


def _user(*parts: Json) -> list[Json]:
    return [{"role": "user", "content": list(parts)}]


def _openai(text: str, images: list[str]) -> Json:
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}} for data in images]
    return {"messages": _user(*parts, {"type": "text", "text": text}), "max_tokens": MAX_TOKENS, "temperature": 0}


def _responses(text: str, images: list[str]) -> Json:
    parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"} for data in images]
    items = _user(*parts, {"type": "input_text", "text": text})
    return {"input": items, "max_output_tokens": MAX_TOKENS, "temperature": 0}


def _anthropic(text: str, images: list[str]) -> Json:
    sources = [{"type": "base64", "media_type": "image/png", "data": data} for data in images]
    parts = [{"type": "image", "source": source} for source in sources]
    return {"messages": _user(*parts, {"type": "text", "text": text}), "max_tokens": MAX_TOKENS, "temperature": 0}


def _ollama(text: str, images: list[str]) -> Json:
    message = {"role": "user", "content": text, "images": images}
    return {"messages": [message], "options": {"num_predict": MAX_TOKENS, "temperature": 0}}


OPENAI = ChatApi(
    "/v1/chat/completions",
    _openai,
    text=lambda answer: answer["choices"][0]["message"]["content"] or "",
    streamed_text=lambda event: event["choices"][0]["delta"].get("content"),
)
RESPONSES = ChatApi(
    "/v1/responses",
    _responses,
    text=lambda answer: "".join(part["text"] for item in answer["output"] for part in item["content"]),
    streamed_text=lambda event: event["delta"] if event["type"] == "response.output_text.delta" else None,
)
ANTHROPIC = ChatApi(
    "/v1/messages",
    _anthropic,
    text=lambda answer: "".join(block["text"] for block in answer["content"]),
    streamed_text=lambda event: event.get("delta", {}).get("text"),
)
OLLAMA = ChatApi(
    "/api/chat",
    _ollama,
    text=lambda answer: answer["message"]["content"],
    streamed_text=lambda event: event["message"]["content"],
)
CHAT_APIS = OPENAI, RESPONSES, ANTHROPIC, OLLAMA
