"""A flood that cycles through more models than fit in the budget. The exit status is 1 if a target is missed.

Each model first answers some prompts in a server of its own. Every answer in the flood must equal one of those, to the
last bit of its logprobs or its vector.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import httpx

from benchmarks import report, servers
from benchmarks.memory.watch import Watch
from benchmarks.report import Target
from benchmarks.workloads import MODEL
from forebay.bench import local
from forebay.config.sizes import parse_size

GENERATORS = MODEL, "distilgpt2"
EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
PROMPTS = [f"Note {index}: " + "the river runs past the mill, " * (1 + 3 * index) for index in range(6)]
REFUSALS = 429, 503
TIMEOUT_SECONDS = 330


@dataclass
class Model:
    source: str
    embeds: bool
    alone: list[object] = field(default_factory=list)
    """Its answer to each prompt, from a server that has no other model."""

    def ask(self, http: httpx.Client, prompt: int) -> httpx.Response:
        if self.embeds:
            return http.post("/v1/embeddings", json={"model": self.source, "input": PROMPTS[prompt]})
        settings = {"max_tokens": 8, "temperature": 1, "seed": prompt, "logprobs": 2}
        return http.post("/v1/completions", json={"model": self.source, "prompt": PROMPTS[prompt], **settings})

    def answer(self, response: httpx.Response) -> object:
        return response.raise_for_status().json()["data" if self.embeds else "choices"]


def connect(server: local.LocalServer) -> httpx.Client:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(base_url=server.endpoint.url, timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False)


def outcome(model: Model, http: httpx.Client, prompt: int) -> str:
    try:
        response = model.ask(http, prompt)
        if response.status_code in REFUSALS and response.json()["error"]["message"]:
            return "refused"
        return "same" if model.answer(response) == model.alone[prompt] else "different"
    except (httpx.HTTPError, ValueError, KeyError) as error:
        report.progress(f"{model.source}: {error!r}")
        return "failed"


def flood(models: list[Model], http: httpx.Client, clients: int, seconds: float) -> list[tuple[str, str, float]]:
    """Each client asks the models in turn. Returns each request's model, outcome and seconds."""
    end = time.monotonic() + seconds

    def client(index: int) -> list[tuple[str, str, float]]:
        chance = random.Random(index)
        results = []
        for model in islice(cycle(models), index, None):
            began = time.monotonic()
            if began > end:
                break
            result = outcome(model, http, chance.randrange(len(PROMPTS)))
            results.append((model.source, result, time.monotonic() - began))
        return results

    with ThreadPoolExecutor(clients) as threads:
        return [result for results in threads.map(client, range(clients)) for result in results]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generators", nargs="*", default=GENERATORS, metavar="MODEL")
    parser.add_argument("--embedders", nargs="*", default=EMBEDDERS, metavar="MODEL")
    parser.add_argument("--memory", default="1792MiB")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=40)
    arguments = parser.parse_args()
    models = [Model(source, embeds=False) for source in arguments.generators]
    models += [Model(source, embeds=True) for source in arguments.embedders]
    names = ", ".join(model.source for model in models)
    report.print_setting({"Models": names, "Budget": arguments.memory, "Clients": str(arguments.clients)})
    serve = [*servers.FOREBAY, servers.ON_CPU, f"--memory={arguments.memory}"]
    for model in models:
        with local.serve([*serve, model.source]) as server, connect(server) as http:
            model.alone = [model.answer(model.ask(http, prompt)) for prompt in range(len(PROMPTS))]

    with tempfile.TemporaryDirectory() as folder, closing(Watch()) as watch:
        config = Path(folder, "forebay.toml")
        config.write_text("".join(f"[models.{json.dumps(model.source)}]\non_demand = true\n" for model in models))
        with local.serve([*watch.wrapper, *serve, f"--config={config}"]) as server, connect(server) as http:
            results = flood(models, http, arguments.clients, arguments.seconds)
            log = server.log.read_text()
            peak = watch.take().peak

    outcomes = Counter(result for _, result, _ in results)
    answered = Counter(source for source, result, _ in results if result == "same")
    none = Target("≤", 0)
    return report.print_figures(
        [
            ("Peak memory of the process tree, over the budget", peak / parse_size(arguments.memory), Target("≤", 1)),
            ("Models unloaded to make room", log.count("Unloading "), Target("≥", len(models))),
            ("Requests answered", outcomes["same"] + outcomes["different"], None),
            ("Answers of the model that gave the fewest", min(answered[m.source] for m in models), Target("≥", 1)),
            ("Answers that differ from the model's alone", outcomes["different"], none),
            ("Requests refused with 429 or 503 and a message", outcomes["refused"], None),
            ("Requests that failed otherwise", outcomes["failed"], none),
            ("Tracebacks in the server's log", log.count("Traceback"), none),
            ("Longest request (s)", max(seconds for *_, seconds in results), None),
        ]
    )


if __name__ == "__main__":
    raise SystemExit(main())
