"""The first token for a photo, against transformers and llama.cpp, and what a follow-up question finds cached.

It also compares Forebay's prompt ids and greedy answers with those of transformers in float32. The exit status is 1 if
a target is missed.
"""

import argparse
import base64
import io
import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import PIL.Image
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from sklearn.datasets import load_sample_image

from benchmarks import report, servers
from benchmarks.engines import free_port
from benchmarks.paired import in_turn
from benchmarks.peers import DEFAULT_FOLDER, Peers, sixteen_bits
from benchmarks.report import Comparison, Target
from forebay.bench import local
from forebay.bench.local import LocalServer
from forebay.memory.machine import usable_cores
from forebay.models.hub import locate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
FOLLOW_UP = "Which colours does it have?"
ANSWER_TOKENS = 16
LANDSCAPE = "china.jpg", (0, 0, 640, 427)
STRIP = "china.jpg", (0, 200, 640, 350)
PHOTOS = {"landscape": LANDSCAPE, "portrait": ("flower.jpg", (215, 0, 420, 427)), "strip": STRIP}
"""Each is one of scikit-learn's photos, and the box that is cut from it. They have 13, 9 and 5 views."""
TOWER_RUNS = "forebay:vision_tower_runs_total"

Messages = list[dict[str, Any]]
FirstToken = Callable[[bytes], int]
"""Asks for one token about a JPEG file, and returns the prompt's length."""


def photo(name: str, box: tuple[int, int, int, int], variant: int = 0) -> bytes:
    """Returns a JPEG file. Variants differ in their quality, so that no cache has seen one before."""
    file = io.BytesIO()
    PIL.Image.fromarray(load_sample_image(name)).crop(box).save(file, "JPEG", quality=95 - variant)
    return file.getvalue()


def question_about(jpeg: bytes) -> Messages:
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def chat(server: LocalServer, messages: Messages, tokens: int, **fields: Any) -> dict[str, Any]:
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0, **fields}
    with server.endpoint.open("chat/completions", body) as response:
        return json.load(response)


def first_token(server: LocalServer, jpeg: bytes) -> int:
    return chat(server, question_about(jpeg), 1)["usage"]["prompt_tokens"]


def tower_runs(server: LocalServer) -> float:
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    [runs] = [sample.value for family in families for sample in family.samples if sample.name == TOWER_RUNS]
    return runs


class Transformers:
    """The model in this process. Its time includes decoding the file and preparing the pixels, as a server's does."""

    def __init__(self, dtype: str) -> None:
        folder = locate(MODEL, None)
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).eval()

    def answer(self, jpeg: bytes, tokens: int, **settings: Any) -> tuple[list[int], list[int]]:
        """Returns the ids of the prompt and of the greedy answer. The `settings` are the image processor's."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[PIL.Image.open(io.BytesIO(jpeg))], return_tensors="pt", **settings)
        prompt = inputs["input_ids"][0].tolist()
        with torch.inference_mode():
            output = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return prompt, output[0, len(prompt) :].tolist()

    def first_token(self, jpeg: bytes) -> int:
        return len(self.answer(jpeg, 1)[0])


def timed(contestant: FirstToken, jpeg: bytes) -> tuple[float, int]:
    began = time.perf_counter()
    tokens = contestant(jpeg)
    return time.perf_counter() - began, tokens


def fastest(settings: dict[str, FirstToken]) -> dict[str, FirstToken]:
    """Returns the setting that is quickest on the smallest photo. That also warms each of them up."""
    seconds = {name: timed(contestant, photo(*STRIP))[0] for name, contestant in settings.items()}
    report.progress("Trials:", seconds)
    best = min(seconds, key=seconds.__getitem__)
    return {best: settings[best]}


def llama_settings(peers: Peers, stack: ExitStack) -> dict[str, FirstToken]:
    model, mmproj = peers.multimodal_gguf(MODEL, sixteen_bits())
    command = [str(peers.llama_tool("server")), "-m", str(model), "--mmproj", str(mmproj), "-t", str(usable_cores())]
    command += ["-np", "1", "-c", "2048", "--cache-ram", "0"]
    settings = {}
    for flash in ("on", "off"):
        server = stack.enter_context(local.serve([*command, "-fa", flash], port=free_port()))
        settings[f"llama.cpp, {sixteen_bits()}, `-fa {flash}`"] = partial(first_token, server)
    return settings


def compare_speed(ours: FirstToken, peers: dict[str, FirstToken], rounds: int) -> list[Comparison]:
    """A peer's ratio is of speeds, so the figures are photos a minute."""
    contestants = {"Forebay": ours} | peers
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    lengths = {}
    for number in range(rounds):
        jpeg = photo(*LANDSCAPE, variant=1 + number)
        for name in in_turn(contestants, number):
            seconds, lengths[name] = timed(contestants[name], jpeg)
            rates[name].append(60 / seconds)
            report.progress(f"Round {number + 1}, {name}:", {"seconds": seconds, "prompt tokens": lengths[name]})
    if max(lengths.values()) - min(lengths.values()) >= 64:
        raise SystemExit(f"The prompts differ by a tile or more, so their times cannot be compared: {lengths}")
    figure = f"First tokens a minute, one photo at a time ({60 / median(rates['Forebay']):.1f} s each)"
    return [Comparison(figure, name, rates["Forebay"], rates[name], Target("≥", 1.5)) for name in peers]


def check_answers(server: LocalServer, oracle: Transformers) -> list[tuple[str, float, Target | None]]:
    same_prompts = same_answers = 0
    cached_shares = []
    repeated_runs = 0.0
    for shape, cut in PHOTOS.items():
        jpeg = photo(*cut)
        messages = question_about(jpeg)
        reply = chat(server, messages, ANSWER_TOKENS, return_token_ids=True)
        [choice] = reply["choices"]
        prompt, answer = oracle.answer(jpeg, ANSWER_TOKENS)
        same_prompts += reply["prompt_token_ids"] == prompt
        same_answers += choice["token_ids"] == answer
        report.progress(f"{shape}: {choice['message']['content']!r}", {"same": choice["token_ids"] == answer})
        runs = tower_runs(server)
        later = [{"role": "assistant", "content": choice["message"]["content"]}, {"role": "user", "content": FOLLOW_UP}]
        usage = chat(server, messages + later, 1)["usage"]
        cached_shares.append(100 * usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"])
        repeated_runs += tower_runs(server) - runs
    return [
        ("Photos that get transformers' prompt ids, %", 100 * same_prompts / len(PHOTOS), Target("≥", 100)),
        ("Photos that get its greedy answer, %", 100 * same_answers / len(PHOTOS), Target("≥", 100)),
        ("Least share of a follow-up's prompt that is cached, %", min(cached_shares), Target("≥", 80)),
        ("Views that the tower runs for the follow-ups", repeated_runs, Target("≤", 0)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="where to install them")
    parser.add_argument("--rounds", type=int, choices=range(10), default=3, help="with 0, nothing is timed")
    arguments = parser.parse_args()
    peers = Peers(arguments.peers)
    torch.set_num_threads(usable_cores())
    oracle = Transformers("float32")
    comparisons = []
    with ExitStack() as stack:
        server = stack.enter_context(servers.forebay(MODEL))
        figures = check_answers(server, oracle)
        setting = {"Model": MODEL, "transformers": transformers.__version__}
        if arguments.rounds:
            in_process = {"transformers, float32": oracle, "transformers, bfloat16": Transformers("bfloat16")}
            best = fastest({name: each.first_token for name, each in in_process.items()})
            best |= fastest(llama_settings(peers, stack))
            comparisons = compare_speed(partial(first_token, server), best, arguments.rounds)
            setting["llama.cpp"] = peers.llama_server().version()
    report.print_setting(setting)
    if comparisons:
        report.print_comparisons(comparisons)
    return report.print_figures(figures) or int(not all(each.met for each in comparisons))


if __name__ == "__main__":
    raise SystemExit(main())
