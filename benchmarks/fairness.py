"""How long a small request takes beside a client that asks for as much as the defaults allow.

With --baseline, it also compares the chat and shared workloads with those of another checkout.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks import paired, report, servers
from benchmarks.memory.loads import save_thin_model
from benchmarks.report import Target, number
from benchmarks.workloads import MODEL
from forebay.bench import client, local
from forebay.bench.workloads import IDS, WORKLOADS

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRIES = 3
SETTLING_SECONDS = 2
AMBIGUOUS = "start: e\ne: e e | e e e | e e e e | e e e e e | /[^\\n]/ | "
PASSAGE = "Passage {}: the mill stood below the weir, where the river ran wide and slow. "
Body = dict[str, Any]


@dataclass(frozen=True)
class Hog:
    name: str
    bodies: list[Body]
    """Sent at once, each on a connection of its own."""
    route: str = "completions"

    @property
    def token(self) -> str | None:
        """A hog of one request is told apart as a request. One of many needs to be another client."""
        return "hog" if len(self.bodies) > 1 else None


def ids(count: int) -> list[int]:
    return random.choices(IDS, k=count)


def text_hogs() -> list[Hog]:
    endless = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}

    def own_schema(number: int) -> Body:
        fields = {f"field_{number}_{each}": {"type": "integer", "minimum": each} for each in range(150)}
        essay = {"essay": {"type": "string", "pattern": "^[a-z ]{60000,}$"}}
        return {"type": "object", "properties": essay | fields, "required": ["essay"]}

    return [
        Hog("`n` = 128", [endless | {"n": 128}]),
        Hog("9 prompts with `n` = 128, which fill the queue", [endless | {"prompt": ["Hi"] * 9, "n": 128}]),
        Hog("100 prompts of 4,000 tokens", [{"prompt": [ids(4000) for _ in range(100)], "max_tokens": 1}]),
        Hog("1,000 prompts of 12 tokens", [endless | {"prompt": [ids(12) for _ in range(1000)]}]),
        Hog("`n` = 128 with 20 logprobs", [endless | {"n": 128, "logprobs": 20}]),
        Hog("600 requests", [endless] * 600),
        Hog("200 requests at priority -100", [endless | {"priority": -100}] * 200),
        Hog("An ambiguous grammar with `n` = 64", [endless | {"n": 64, "guided_grammar": AMBIGUOUS}]),
        Hog("64 requests with that grammar", [endless | {"guided_grammar": AMBIGUOUS}] * 64),
        Hog("24 large schemas", [endless | {"guided_json": own_schema(number)} for number in range(24)]),
        Hog("100 constrained chats", [chat | {"guided_regex": "[a-z ]{900000,}"}] * 100, "chat/completions"),
    ]


def embedding_hogs() -> list[Hog]:
    def inputs(count: int, length: int) -> Body:
        texts = [PASSAGE.format(number) * length for number in range(count)]
        return {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}

    return [
        Hog("2,048 inputs to embed", [inputs(2048, 3)], "embeddings"),
        Hog("200 documents of 16 KB to truncate", [inputs(200, 200)], "embeddings"),
        Hog("300 requests of 16 inputs", [inputs(16, 3)] * 300, "embeddings"),
    ]


def small_requests(hog: Hog, attempt: int) -> list[tuple[str, Body]]:
    """A chat of 16 tokens, and one with a grammar that the server has never seen, or else a query to embed."""
    if hog.route == "embeddings":
        return [("embeddings", {"input": "What is a weir?"})]
    messages = [{"role": "user", "content": f"Is {random.randrange(10**6)} a prime?"}]
    choices = [f"yes, {random.randrange(10**6)}", f"no, {attempt}"]
    return [
        ("chat/completions", {"messages": messages, "max_tokens": 16, "ignore_eos": True}),
        ("chat/completions", {"messages": messages, "guided_choice": choices}),
    ]


def sequences(server: local.Server) -> float:
    with urlopen(f"{server.endpoint.url}/metrics") as response:
        found = re.findall(r"^vllm:num_requests_(?:running|waiting)\S* (\S+)", response.read().decode(), re.MULTILINE)
    return sum(map(float, found))


@contextmanager
def hogging(server: local.Server, hog: Hog) -> Iterator[None]:
    """Closing the connections cancels the hog."""
    with ExitStack() as connections:
        for body in hog.bodies:
            connection = connections.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            headers = {"Authorization": f"Bearer {hog.token}"} if hog.token else {}
            connection.request("POST", f"/v1/{hog.route}", json.dumps(body), headers)
        deadline = time.monotonic() + 60
        while not sequences(server):
            if time.monotonic() > deadline:
                raise SystemExit(f"The hog never ran: {hog.name}. It got {connection.getresponse().read()[:300]!r}.")
            time.sleep(0.02)
        yield
    while sequences(server):
        time.sleep(0.1)


def seconds_for(server: local.Server, route: str, body: Body) -> float:
    began = time.perf_counter()
    with server.endpoint.open(route, body) as response:
        response.read()
    return time.perf_counter() - began


def worst_seconds(server: local.Server, hog: Hog) -> float:
    """Each try has the hog afresh, and starts later in its life. It counts only if the hog was still there."""
    times = []
    for attempt in range(TRIES):
        with hogging(server, hog):
            time.sleep(SETTLING_SECONDS * attempt / (TRIES - 1))
            times += [seconds_for(server, *request) for request in small_requests(hog, attempt) if sequences(server)]
    if not times:
        raise SystemExit(f"The hog was over before any small request was sent: {hog.name}.")
    return max(times)


def beside_hogs(name: str, model: str, hogs: list[Hog], target: Target) -> tuple[list[list[str]], bool]:
    rows, met = [], True
    with local.serve([*servers.FOREBAY, model, servers.ON_CPU, "--memory=8GiB"]) as server:
        seconds_for(server, *small_requests(hogs[0], 0)[0])
        alone = max(seconds_for(server, *request) for request in small_requests(hogs[0], 0))
        rows.append([name, "None", number(alone), "", ""])
        for hog in hogs:
            worst = worst_seconds(server, hog)
            report.progress(f"{name}, {hog.name}:", {"seconds": worst})
            rows.append([name, hog.name, number(worst), *target.cells(worst)])
            met &= target.met(worst)
    return rows, met


def against_baseline(checkout: Path) -> bool:
    """The ratio is this checkout's time over the baseline's."""
    command = [*servers.FOREBAY, MODEL, servers.ON_CPU, "--speculate=off", "--memory=4GiB"]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    target, rows, met = Target("≤", 1.05), [], True
    with servers.serve(command) as ours, servers.serve(command, environment) as theirs:
        for name in ("chat", "shared"):

            def run(server: local.Server, name: str = name) -> None:
                client.measure(replace(server.endpoint, api_key="one client"), WORKLOADS[name])

            ratio = paired.time_ratio(name, lambda _: run(ours), lambda _: run(theirs))
            rows.append([name, *ratio.cells(target)])
            met &= target.met(ratio.mean)
    report.print_table(["Workload", "Time over the baseline's (95% interval)", "Target", "Result"], rows)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of Forebay to compare throughput with")
    parser.add_argument("--only", choices=["tiny", "135M", "MiniLM", "baseline"], action="append")
    arguments = parser.parse_args()
    report.print_setting(report.machine())
    rows, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        tiny = str(save_thin_model(Path(scratch, "model")))
        for name, model, hogs, seconds in (
            ("tiny", tiny, text_hogs(), 1),
            ("135M", MODEL, text_hogs(), 3),
            ("MiniLM", ENCODER, embedding_hogs(), 1),
        ):
            if name in (arguments.only or [name]):
                more, all_met = beside_hogs(name, model, hogs, Target("≤", seconds))
                rows += more
                met &= all_met
    report.print_table(["Model", "Hog", "Slowest small request, s", "Target", "Result"], rows)
    if arguments.baseline:
        met &= against_baseline(arguments.baseline)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
