"""Visits to each kind of model: chats in every API, images, stored responses, beams, reranking and embedding."""

import io
import math
from contextlib import suppress

import numpy as np
from PIL import Image

from benchmarks.soak.chats import CHAT_APIS, OLLAMA, OPENAI, RESPONSES
from benchmarks.soak.client import Fault, Rejected, SoakClient, check
from benchmarks.soak.files import EMBEDDER, HYBRID, MAIN, ON_DEMAND, RERANKER, T5, VISION
from benchmarks.soak.visitor import Body, Json, Visit, Visitor

PICTURES = [("JPEG", 64, 64), ("JPEG", 1600, 1200), ("PNG", 300, 200), ("PNG", 7, 90), ("WEBP", 200, 500)]
PADDING_BYTES = 400_000
FILLERS = 256
"""Each is the first picture, with 160 KiB of tower outputs and its padding. The image cache holds 33 MiB of the
former, and the store of responses 72 MiB of the latter."""


class ModelVisits(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self._pictures = [_make_picture(*picture) for picture in PICTURES]
        self.requests: list[Visit] = [
            *(self.same_chat, self.hybrid, self.encoder_decoder, self.beams, self.image, self.broken_image),
            *(self.stored_response, self.reranking, self.embedding),
        ]
        self.bodies: list[Body] = [self._any_chat, self._search, self._rerank, self._embed]

    async def fill_caches(self, client: SoakClient) -> None:
        """The visits would take minutes to fill the image cache and the store, which would look like a leak."""
        for _ in range(FILLERS):
            image = self._pictures[0] + self._chance.randbytes(PADDING_BYTES)
            path, body = RESPONSES.request(VISION, "What is it?", [image])
            await client.post(path, body | {"max_output_tokens": 1})

    async def same_chat(self, client: SoakClient) -> None:
        await self._check_chat(client, self._pick(MAIN, HYBRID, VISION))

    async def hybrid(self, client: SoakClient) -> None:
        await self._check_completions(client, HYBRID)

    async def encoder_decoder(self, client: SoakClient) -> None:
        await self._check_completions(client, T5)

    async def beams(self, client: SoakClient) -> None:
        path, body = self._search()
        answer = await client.post(path, body)
        choices = [choice for event in (answer if body["stream"] else [answer]) for choice in event["choices"]]
        texts = ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(2)]
        ended = sorted((choice for choice in choices if choice["finish_reason"]), key=lambda choice: choice["index"])
        best, second = (choice["beam_score"] for choice in ended)
        check(best >= second, "beams out of order")
        self._check_same(("beams", body["model"], body["prompt"]), (texts, best, second))

    async def image(self, client: SoakClient) -> None:
        numbers = self._chance.choices(range(len(PICTURES)), k=self._pick(1, 1, 2))
        await self._check_chat(client, VISION, *numbers)

    async def broken_image(self, client: SoakClient) -> None:
        """Only decoding finds that a file is cut off, by when the engine has the request and its first image."""
        whole = self._picture(self._chance.randrange(len(PICTURES)))
        cut_off = whole[: self._chance.randrange(len(whole) // 2)]
        model, image = self._pick((VISION, cut_off), (VISION, cut_off), (VISION, b"no picture"), (MAIN, whole))
        with suppress(Rejected):
            await client.post(*self._pick(*CHAT_APIS).request(model, self._text(20), [whole, image]))
            raise Fault("a broken image was answered")

    async def stored_response(self, client: SoakClient) -> None:
        number = self._chance.randrange(len(PICTURES))
        image = self._pictures[number] + self._chance.randbytes(self._chance.randrange(PADDING_BYTES))
        first = await client.post(*RESPONSES.request(VISION, "What is it?", [image]))
        check(first["store"], "a response was not stored")
        url = f"{RESPONSES.path}/{first['id']}"
        check((await client.http.get(url)).json()["output"] == first["output"], "another response was stored")

        path, body = RESPONSES.request(VISION, "And then?", [], stream=self._pick(True, False))
        second = await client.post(path, body | {"previous_response_id": first["id"]})
        self._check_same(("stored", number), RESPONSES.read(second))
        if self._pick(True, False):
            await client.http.delete(url)
            check((await client.http.get(url)).status_code == 404, "a deleted response is still there")

    async def reranking(self, client: SoakClient) -> None:
        path, body = self._rerank()
        results = (await client.post(path, body))["results"]
        scores = [result["relevance_score"] for result in results]
        check(len(scores) == len(body["documents"]) and scores == sorted(scores, reverse=True), "a wrong ranking")
        for result in results:
            self._check_same(("score", body["query"], body["documents"][result["index"]]), result["relevance_score"])

    async def embedding(self, client: SoakClient) -> None:
        path, body = self._embed()
        answer = await client.post(path, body)
        vectors = answer["embeddings"] if path == "/api/embed" else [each["embedding"] for each in answer["data"]]
        for text, vector in zip(body["input"], vectors, strict=True):
            check(math.isclose(math.hypot(*vector), 1, abs_tol=1e-4), "a vector that is not of unit length")
            self._check_same((path, text), vector)

    async def model_on_demand(self, client: SoakClient) -> None:
        """Loads the model with a chat, and unloads it."""
        await self._check_chat(client, ON_DEMAND)
        answer = await client.post(OLLAMA.path, {"model": ON_DEMAND, "keep_alive": 0, "stream": False})
        check(answer["done_reason"] == "unload", "an idle model was not unloaded")

    async def _check_chat(self, client: SoakClient, model: str, *pictures: int) -> None:
        api = self._pick(*CHAT_APIS)
        text = "Describe it." if pictures else self._known_text().strip()
        path, body = api.request(model, text, [self._picture(number) for number in pictures], self._pick(True, False))
        question = MAIN if model == ON_DEMAND else model, text, pictures
        if api is OPENAI and not body["stream"]:
            answer = await client.post(path, body | {"logprobs": True})
            logprobs = str(answer["choices"][0]["logprobs"])
            self._check_same(("logprobs", question), logprobs)
            self._check_same(logprobs, question)  # Another picture or text must give other logprobs.
        else:
            answer = await client.post(path, body)
        self._check_same(question, api.read(answer))

    async def _check_completions(self, client: SoakClient, model: str) -> None:
        """The new prompt fills the model's cache, and the known one beside it must get its earlier answer."""
        known = self._known_text()
        body = {"model": model, "prompt": [self._text(), known], "max_tokens": 12, "temperature": 0, "logprobs": 1}
        new, old = (await client.post("/v1/completions", body))["choices"]
        check(new["finish_reason"], "no proper end")
        self._check_same(("completion", model, known), (old["text"], old["logprobs"]))

    def _any_chat(self) -> tuple[str, Json]:
        images = self._pick([], [self._picture(2)])
        return self._pick(*CHAT_APIS).request(VISION, self._text(), images, self._pick(True, False))

    def _search(self) -> tuple[str, Json]:
        body = {"model": self._pick(MAIN, HYBRID, T5), "prompt": self._known_text(), "max_tokens": 8}
        return "/v1/completions", body | {"beam_width": 3, "n": 2, "stream": self._pick(True, False)}

    def _rerank(self) -> tuple[str, Json]:
        body = {"model": RERANKER, "query": self._known_text(), "documents": self._known_texts()}
        return self._pick("/rerank", "/v1/rerank", "/v2/rerank"), body

    def _embed(self) -> tuple[str, Json]:
        body = {"model": EMBEDDER, "input": self._known_texts(), "normalize": True}
        return self._pick("/v1/embeddings", "/api/embed"), body

    def _known_texts(self) -> list[str]:
        return [self._known_text() for _ in range(self._chance.randint(1, 8))]

    def _picture(self, number: int) -> bytes:
        """Bytes after a file's end change no pixel, but the server's caches miss, so it must decode the file again."""
        return self._pictures[number] + self._pick(b"", self._chance.randbytes(8))


def _make_picture(format: str, width: int, height: int) -> bytes:
    colours = np.random.default_rng(width).integers(0, 256, (9, 12, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height)).save(file, format)
    return file.getvalue()
