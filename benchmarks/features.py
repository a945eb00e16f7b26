"""What JSON constraints and LoRA adapters cost, and how random schemas end.

It needs the test extra. The exit status is 1 if a target is missed.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks import report, schemas, servers
from benchmarks.paired import time_ratio
from benchmarks.report import Target, number
from benchmarks.workloads import MODEL
from forebay import LLM, Sampling
from forebay.bench import client
from forebay.bench.client import Endpoint
from forebay.bench.workloads import WORKLOADS

CHAT = WORKLOADS["chat"]
SCHEMAS = 200
TARGETS = {"q_proj and v_proj": ["q_proj", "v_proj"], "every linear layer": "all-linear"}
Rows = Iterator[list[str]]


def kept(title: str, plain: Endpoint, other: Endpoint, extras: Sequence[Mapping[str, Any]], least: float) -> list[str]:
    def run(endpoint: Endpoint, extras: Sequence[Mapping[str, Any]], _: int) -> None:
        if client.measure(endpoint, CHAT, extras=extras)["output_tokens"] != CHAT.requests * CHAT.output_tokens:
            raise SystemExit(f"{title}: an answer ended early.")

    run(other, extras, 0)
    ratio = time_ratio(title, partial(run, plain, [{}]), partial(run, other, extras))
    return [f"{title}: throughput over that without", *ratio.cells(Target("≥", least))]


def constraints() -> Rows:
    """Each request has a schema of its own, as a list too long to end."""
    records = map(schemas.schema, range(CHAT.requests))
    lists = [{"$defs": each.pop("$defs"), "type": "array", "items": each, "minItems": 200} for each in records]
    with servers.forebay() as server:
        yield kept("16 JSON schemas", server.endpoint, server.endpoint, [{"guided_json": each} for each in lists], 0.95)


def adapters() -> Rows:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    for title, modules in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            names = [f"adapter-{i}" for i in range(CHAT.requests)]
            base = AutoModelForCausalLM.from_pretrained(MODEL)
            model = get_peft_model(base, LoraConfig(r=16, target_modules=modules))
            for name in names:
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight.data.normal_(0, 0.01)
                model.save_pretrained(Path(folder, name))
            flags = [f"--lora-modules={name}={Path(folder, name)}" for name in names]
            with servers.forebay() as plain, servers.forebay(MODEL, *flags) as adapted:
                extras = [{"model": name} for name in names]
                yield kept(f"16 rank-16 adapters on {title}", plain.endpoint, adapted.endpoint, extras, 0.8)


def endings() -> Rows:
    every = list(map(schemas.schema, range(SCHEMAS)))
    chats = [[{"role": "user", "content": f"Give an example for this JSON schema: {json.dumps(s)}"}] for s in every]
    samplings = [Sampling(json_schema=each, max_tokens=512, temperature=0.7, seed=i) for i, each in enumerate(every)]
    with LLM(MODEL, device="cpu") as llm:
        outputs = llm.chat(chats, samplings, progress=False)
    whole = [(each, output) for each, output in zip(every, outputs, strict=True) if output.finish_reason == "stop"]
    check = partial(jsonschema.Draft202012Validator, format_checker=jsonschema.FormatChecker())
    valid = sum(check(each).is_valid(json.loads(output.text)) for each, output in whole)
    for title, share, least in (
        ("end with stop", len(whole) / SCHEMAS, 0.9),
        ("of those, valid", valid / len(whole), 1),
    ):
        yield [f"{SCHEMAS} schemas: {title}", number(share), *Target("≥", least).cells(share)]


CASES = {case.__name__: case for case in (constraints, adapters, endings)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="the default is all")
    rows = [row for name in parser.parse_args().case or CASES for row in CASES[name]()]
    report.print_table(["Case", "Measured (95% interval)", "Target", "Result"], rows)
    return 0 if all(row[-1].startswith("met") for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
