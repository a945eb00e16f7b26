"""The model, the soft prompts and the requests. Every load sends half of its requests through each protocol."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.memory.clients import Request
from benchmarks.workloads import MODEL
from forebay.api.tgis import MESSAGES
from forebay.models.hub import locate
from forebay.models.model import tensors
from forebay.models.registry import read_model

LENGTH = 1024
MAX_PREFIX_LENGTH = 512
THIN = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 128, "torch_dtype": "float16"}
THIN |= {"num_attention_heads": 16, "num_key_value_heads": 16}
"""17 KiB of KV for each token, with a sixteenth of SmolLM2-135M's arithmetic."""
THIN_HYBRID = THIN | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 4}
THIN_HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 4}
THIN_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 16}
"""A state takes about 50 pages, as a small Qwen3.5's does. That is over 3 MiB, so a few hundred fill the budget."""
THIN_T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "torch_dtype": "float16"}
THIN_T5 |= {"d_model": 256, "d_ff": 256, "d_kv": 128, "num_heads": 16, "num_layers": 2, "decoder_start_token_id": 0}
"""A token takes 17 KiB of KV here too, in the input as in the output."""
WORDS = [f" {word}" for word in ("water", "gate", "mill", "river", "stone", "wheel", "night", "flow")]
DETAILS = {"generated_tokens": True, "token_logprobs": True, "token_ranks": True, "top_n_tokens": 20}


@dataclass(frozen=True)
class Load:
    requests: list[Request]
    at_once: int
    within_limits: bool
    """Whether, by itself, it gives the server no cause to refuse any."""
    fills_memory: bool = False
    """Whether, by itself, it must bring the server close to its budget."""


@dataclass(frozen=True)
class Sizes:
    """The server's stated limits, in bytes."""

    body: int
    text: int
    message: int


def save_thin_model(folder: Path, shape: dict[str, Any] = THIN, like: str = MODEL) -> Path:
    """Saves random weights, with the tokenizer of the model `like`, and its config but for `shape`."""
    source = locate(like, None)
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | shape))
    model = read_model(folder, max_view_tokens=LENGTH)
    shapes = {t.name: t.stored_shape or (t.shape[::-1] if t.transposed else t.shape) for t in tensors(model)}
    gains = {name for name, stored in shapes.items() if len(stored) == 1 and not name.endswith(".bias")}
    weights = {name: rng.normal(name in gains, 0.06, stored) for name, stored in shapes.items()}
    save_file({name: array.astype(np.float16) for name, array in weights.items()}, folder / "model.safetensors")
    return folder


def make_loads(store: Path, width: int, sizes: Sizes, share: float) -> dict[str, Load]:
    """`share` scales down what takes arithmetic."""
    rng = random.Random(0)
    rows = np.random.default_rng(0)

    def some(count: int) -> range:
        return range(2 * max(1, round(count * share / 2)))

    def text(tokens: int) -> str:
        return "".join(rng.choices(WORDS, k=tokens))

    def prefixed(id: str, tokens: int, turn: int) -> Request:
        _save_soft_prompt(store / id, rows.normal(0, 0.06, (tokens, width)))
        return tgis([text(16)], 8, prefix_id=id) if turn % 2 else openai(text(16), 8, prefix_id=id)

    def scored(turn: int) -> Request:
        if turn % 2:
            return tgis([text(LENGTH - 1)], 1, response=DETAILS | {"input_tokens": True})
        return openai(text(LENGTH - 1), 1, echo=True, logprobs=20)

    def unread(turn: int) -> Request:
        if turn % 2:
            params = {"stopping": {"max_new_tokens": 400, "min_new_tokens": 400}, "response": DETAILS}
            request = MESSAGES["SingleGenerationRequest"](request={"text": text(8)}, params=params)
            return Request("GenerateStream", request.SerializeToString(), alone=True, unread=True)
        return Request(
            "/v1/completions", openai(text(8), 400, logprobs=20, n=2, stream=turn % 4 == 0).body, unread=True
        )

    tokens = max(8, int(320 * share))
    widest = [
        openai(text(8), tokens, n=128, logprobs=20, temperature=1, seed=1),
        tgis([text(8) for _ in range(128)], min(tokens, 48), response=DETAILS),
    ]
    tiny = [openai("Hi", 1), Request("Generate", tgis(["Hi"], 1).body, alone=True)]
    return {
        "Distinct prefixes": Load(
            [prefixed(f"mixed-{i}", rng.randint(1, MAX_PREFIX_LENGTH), i) for i in some(500)], 100, True
        ),
        "Longest prefixes at once": Load([prefixed(f"long-{i}", MAX_PREFIX_LENGTH, i) for i in some(200)], 200, True),
        "Prompt logprobs": Load([scored(i) for i in some(48)], 48, True),
        "Largest n and top logprobs": Load(widest, 2, True),
        "Connections": Load(tiny * 1000, 2000, False),
        "Bodies at the limit": Load(_largest_bodies(sizes) * 25, 200, True),
        "Readers that never read": Load([unread(i) for i in some(64)], 64, True),
    }


def make_hybrid_loads(store: Path, width: int, sizes: Sizes, share: float) -> dict[str, Load]:
    """Every prefix leaves snapshots. A quarter of the prefixes come three times, and a third are soft prompts."""
    rng = random.Random(0)
    rows = np.random.default_rng(0)
    requests = []
    for index in range(round(450 * share)):
        tokens = rng.randint(33, 256)
        prefix = ""
        fields = {}
        if index % 3:
            prefix = "".join(rng.choices(WORDS, k=tokens))
        else:
            fields["prefix_id"] = f"hybrid-{index}"
            _save_soft_prompt(store / fields["prefix_id"], rows.normal(0, 0.06, (tokens, width)))
        for _ in range(rng.choice([1, 1, 1, 3])):
            prompt = prefix + "".join(rng.choices(WORDS, k=rng.randint(1, 48)))
            reply = rng.choice([4, 4, 40])
            requests.append(tgis([prompt], reply, **fields) if len(requests) % 2 else openai(prompt, reply, **fields))
    rng.shuffle(requests)
    return {"A hybrid's distinct prefixes": Load(requests, 200, within_limits=True, fills_memory=True)}


def make_t5_loads(store: Path, width: int, sizes: Sizes, share: float) -> dict[str, Load]:
    """The prefixes have an encoder.pt, a decoder.pt or both. Together they are larger than their cache."""
    import torch

    rng = random.Random(0)
    torch.manual_seed(0)
    max_rows = {"encoder": MAX_PREFIX_LENGTH, "decoder": MAX_PREFIX_LENGTH // 2}
    requests = []
    for index in range(round(330 * share)):
        id = f"t5-{index}"
        (store / id).mkdir()
        for stack in (["encoder"], ["decoder"], ["encoder", "decoder"])[index % 3]:
            torch.save(0.06 * torch.randn(rng.randrange(2, max_rows[stack] + 1, 2), width), store / id / f"{stack}.pt")
        text = "".join(rng.choices(WORDS, k=rng.randint(1, 48)))
        requests.append(tgis([text], 8, prefix_id=id) if index % 2 else openai(text, 8, prefix_id=id))
    return {"T5's distinct prefixes": Load(requests, 200, within_limits=True, fills_memory=True)}


def openai(prompt: str, tokens: int, **fields: object) -> Request:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields
    return Request("/v1/completions", json.dumps(body, ensure_ascii=False).encode())


def tgis(texts: list[str], tokens: int, response: dict[str, Any] | None = None, **fields: object) -> Request:
    params = {"stopping": {"max_new_tokens": tokens, "min_new_tokens": tokens}, "response": response}
    request = MESSAGES["BatchedGenerationRequest"](requests=[{"text": text} for text in texts], params=params, **fields)
    return Request("Generate", request.SerializeToString())


def _save_soft_prompt(folder: Path, embeddings: np.ndarray) -> None:
    folder.mkdir()
    save_file({"prompt_embeddings": embeddings.astype(np.float32)}, folder / "adapter_model.safetensors")


def _largest_bodies(sizes: Sizes) -> list[Request]:
    """The shapes that grow most when they are decoded or tokenized. Some are rightly answered with an error."""
    words = "a." * (sizes.text // 2)
    offsets = MESSAGES["BatchedTokenizeRequest"](requests=[{"text": words}] * 2, return_offsets=True)
    wide = {"messages": [{"role": "user", "content": "🌊" + "a" * (sizes.body - 99)}]}
    return [
        openai("Hi", 1, user="a" * (sizes.body - 200)),
        tgis(["Hi"], 1, model_id="a" * (sizes.message - 200)),
        Request("/v1/chat/completions", json.dumps(wide, ensure_ascii=False).encode()),
        Request("Generate", tgis([""] * (sizes.message // 4 - 50), 1).body, never_fits=True),
        Request("/detokenize", json.dumps({"tokens": [12345] * (sizes.body // 24)}).encode().ljust(sizes.body)),
        Request("Tokenize", offsets.SerializeToString()),
        Request("/tokenize", json.dumps({"prompt": words, "user": "a" * (sizes.body - len(words) - 99)}).encode()),
        Request("Tokenize", b"\x12\x00" * (sizes.message // 2)),
    ]
