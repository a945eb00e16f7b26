"""Embedding and reranking over HTTP, against the faster of sentence-transformers and ONNX Runtime in this process.

All three start from the same texts and the same float32 checkpoint, and must agree. It needs the test extra. The exit
status is 1 if a target is missed.
"""

import argparse
import base64
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import report, servers
from benchmarks.paired import in_turn
from benchmarks.peers import DEFAULT_FOLDER
from benchmarks.report import Comparison, Target
from benchmarks.texts import EDITS, QUESTIONS
from forebay.bench import local
from forebay.bench.client import Endpoint
from forebay.memory.machine import usable_cores

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TARGET = Target("≥", 1.5)
BATCH_SIZES = 8, 32
"""Each peer runs with the faster of these. Smaller batches have less padding, and 32 is the library's default."""
WORDS = " ".join([*QUESTIONS, *(passage for _, passage in EDITS)]).split()
SENTENCE = 5, 25
PASSAGE = 60, 140
QUERY = QUESTIONS[0]
Run = Callable[[list[str]], np.ndarray]


class LastOutput(torch.nn.Module):
    """A model of transformers, with positional inputs and only its hidden states or its logits as the output."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(library: Any, path: Path) -> None:
    """Writes the model as ONNX, with the operators that ONNX Runtime's optimizer for transformers can fuse."""
    sample = library.tokenizer(["a b c", "a"], padding=True, return_tensors="pt")
    names = list(sample)
    model = library.transformers_model
    attention = model.config._attn_implementation
    model.set_attn_implementation("eager")
    plain = path.with_suffix(".plain.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    wrapped = LastOutput(model, names).eval()
    torch.onnx.export(wrapped, (*sample.values(),), plain, input_names=names, dynamic_axes=axes, dynamo=False)
    model.set_attn_implementation(attention)
    config = model.config
    optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size).save_model_to_file(str(plain))
    plain.rename(path)


def onnx_peer(library: Any, path: Path) -> Callable[..., np.ndarray]:
    """Like the library, this sorts the texts by length before it batches them."""
    if not path.exists():
        export(library, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads must leave the cores to others.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    reranks = isinstance(library, CrossEncoder)

    def run_batch(texts: list[str]) -> np.ndarray:
        sides = ([QUERY] * len(texts), texts) if reranks else (texts,)
        inputs = library.tokenizer(*sides, padding=True, truncation=True, return_tensors="np")
        [output] = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
        if reranks:
            return output[:, 0]
        sums = (output * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def run(texts: list[str], batch_size: int) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        batches = [[texts[i] for i in order[start : start + batch_size]] for start in range(0, len(texts), batch_size)]
        return np.concatenate([*map(run_batch, batches)])[np.argsort(order)]

    return run


def embed(endpoint: Endpoint, texts: list[str]) -> np.ndarray:
    with endpoint.open("embeddings", {"input": texts, "encoding_format": "base64"}) as response:
        data = json.load(response)["data"]
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "f4") for each in data])


def embed_singly(endpoint: Endpoint, texts: list[str]) -> np.ndarray:
    with ThreadPoolExecutor(16) as clients:
        return np.concatenate([*clients.map(lambda text: embed(endpoint, [text]), texts)])


def rerank(endpoint: Endpoint, texts: list[str]) -> np.ndarray:
    with endpoint.open("rerank", {"query": QUERY, "documents": texts, "return_documents": False}) as response:
        results = json.load(response)["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def rate(run: Run, texts: list[str]) -> float:
    began = time.perf_counter()
    run(texts)
    return len(texts) / (time.perf_counter() - began)


def compare(title: str, ours: Run, peers: dict[str, Any], texts: list[str], rounds: int) -> Comparison:
    """A first pass checks the answers, and chooses the peer and its batch size. The rounds then time only that one."""
    answer = ours(texts)
    trials = {}
    for name, peer in peers.items():
        difference = np.abs(peer(texts[:4], batch_size=4) - answer[:4]).max()
        if difference > 0.005 * np.abs(answer).max():
            raise SystemExit(f"{title}: Forebay differs from {name} by {difference}.")
        trials |= {(name, size): rate(partial(peer, batch_size=size), texts) for size in BATCH_SIZES}
    report.progress(title, {f"{name}/{size}": value for (name, size), value in trials.items()})
    name, size = max(trials, key=trials.__getitem__)
    theirs = partial(peers[name], batch_size=size)
    rates: dict[Run, list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for side in in_turn((theirs, ours), number):
            rates[side].append(rate(side, texts))
    return Comparison(f"{title}, texts/s", f"{name}, batches of {size}", rates[ours], rates[theirs], TARGET)


@contextmanager
def serve(model: str) -> Iterator[Endpoint]:
    with local.serve([*servers.FOREBAY, model, servers.ON_CPU], None) as server:
        yield server.endpoint


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="where the ONNX files go")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--shorten", type=int, choices=[1, 2, 4], default=1, help="divide the numbers of texts by this")
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    chance = random.Random(0)

    def case(title: str, count: int, lengths: tuple[int, int], ours: Run, peers: dict[str, Any]) -> Comparison:
        count //= arguments.shorten
        texts = [" ".join(chance.choices(WORDS, k=chance.randint(*lengths))) for _ in range(count)]
        return compare(title.format(count), ours, peers, texts, arguments.rounds)

    def peers_of(model: str, library: Any, run: Callable[..., np.ndarray]) -> dict[str, Any]:
        path = arguments.peers / f"{Path(model).name}.onnx"
        return {"sentence-transformers": run, "ONNX Runtime": onnx_peer(library, path)}

    embedder = SentenceTransformer(EMBEDDER, device="cpu")
    peers = peers_of(EMBEDDER, embedder, embedder.encode)
    with serve(EMBEDDER) as endpoint:
        results = [
            case("Embedding {} sentences in one request", 64, SENTENCE, partial(embed, endpoint), peers),
            case("Embedding {} sentences from 16 clients", 64, SENTENCE, partial(embed_singly, endpoint), peers),
            case("Embedding {} passages in one request", 16, PASSAGE, partial(embed, endpoint), peers),
        ]
    reranker = CrossEncoder(RERANKER, device="cpu")
    peers = peers_of(RERANKER, reranker, lambda texts, **size: reranker.predict([(QUERY, t) for t in texts], **size))
    with serve(RERANKER) as endpoint:
        results.append(case("Reranking {} passages", 100, PASSAGE, partial(rerank, endpoint), peers))
    report.print_setting({name: version(name) for name in ("sentence-transformers", "torch", "onnxruntime")})
    report.print_comparisons(results)
    return 0 if all(result.met for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
