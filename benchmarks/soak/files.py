"""What the server is given: thin models, adapters, soft prompts and a repository."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

from benchmarks.memory.loads import LENGTH, THIN, THIN_HYBRID, THIN_T5, save_thin_model
from forebay.models.hub import locate
from forebay.models.model import tensors
from forebay.models.registry import read_model

MAIN = "main"
HYBRID = "hybrid"
T5 = "t5"
VISION = "vision"
RERANKER = "reranker"
EMBEDDER = "embedder"
ON_DEMAND = "on-demand"
"""It has the main model's weights."""
ENGINES = MAIN, HYBRID, T5, VISION, RERANKER, EMBEDDER, "writer"
"""The models that stay loaded, in the order in which their engines start."""
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
THIN_ENCODER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
TILE = 128
ADAPTERS = 8
PREFIXES = 40
RANK = 16
"""The adapters and soft prompts do not all fit in their cache."""
LASTING = ""
SPARE = "spare-"
"""The repository has each model under both. Only the spare ones are reloaded and unloaded."""
MEMBERS = ("step", "negate", "writer", "shout", "total")
ENSEMBLES = ("numbers", "story")
LOADED = (*ENSEMBLES, "total")
"""Loading these loads the rest."""
MODEL_PY = """import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        arrays = (request.inputs()[0].as_numpy() for request in requests)
        return [pb.InferenceResponse([pb.Tensor("Y", {})]) for x in arrays]
"""
TOTAL_PY = """import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        totals = (sum(tensor.as_numpy() for tensor in request.inputs()) for request in requests)
        return [pb.InferenceResponse([pb.Tensor("Y", total), pb.Tensor("NEW", total)]) for total in totals]
"""
SEQUENCE_BATCHING = """sequence_batching {
  max_sequence_idle_microseconds: 5000000
  oldest { max_candidate_sequences: 8 }
  state { input_name: "OLD" output_name: "NEW" data_type: TYPE_FP32 dims: [1] }
}"""


@dataclass(frozen=True)
class Files:
    model: Path
    adapters: Path
    prefixes: Path
    repository: Path
    config: Path

    @property
    def flags(self) -> list[str]:
        return [
            *(f"--config={self.config}", "--memory=7300MiB", "--max-num-seqs=16", "--max-queued=32", "--grpc-port=0"),
            *(f"--model-repository={self.repository}", "--repository-memory=2200MiB", "--response-cache-size=2MiB"),
            *("--model-control-mode=explicit", *(f"--load-model={name}" for name in LOADED)),
        ]


def write_files(scratch: Path) -> Files:
    paths = (scratch / name for name in ("loras", "prefixes", "models", "forebay.toml"))
    files = Files(save_thin_model(scratch / MAIN), *paths)
    _write_config(files, _save_other_models(scratch))
    model = read_model(files.model)
    chance = np.random.default_rng(0)

    def save(folder: Path, shapes: dict[str, tuple[int, int]]) -> None:
        folder.mkdir(parents=True)
        arrays = {name: chance.normal(0, 0.06, shape).astype(np.float32) for name, shape in shapes.items()}
        save_file(arrays, folder / "adapter_model.safetensors")

    layers = {f"base_model.model.{t.name.removesuffix('.weight')}": t.shape for t in tensors(model) if "proj" in t.name}
    for number in range(ADAPTERS):
        downs = {f"{name}.lora_A.weight": (RANK, inputs) for name, (_, inputs) in layers.items()}
        ups = {f"{name}.lora_B.weight": (outputs, RANK) for name, (outputs, _) in layers.items()}
        save(folder := files.adapters / str(number), downs | ups)
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    for number in range(PREFIXES):
        save(files.prefixes / str(number), {"prompt_embeddings": (1 + 8 * number, model.shape.hidden)})
    for kind in LASTING, SPARE:
        _write_models(files, kind)
    return files


def _save_other_models(scratch: Path) -> dict[str, Path]:
    (vision := scratch / VISION).mkdir()
    shutil.copy(locate(SMOLVLM, None) / "chat_template.json", vision)
    tiles = {"size": {"longest_edge": 3 * TILE}, "max_image_size": {"longest_edge": TILE}}
    preprocessor = {"image_processor_type": "Idefics3ImageProcessor"} | tiles
    (vision / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    text = THIN | {"model_type": "llama", "vocab_size": 49280}
    tower = THIN_ENCODER | {"image_size": TILE, "patch_size": 16}
    return {
        HYBRID: save_thin_model(scratch / HYBRID, THIN_HYBRID),
        T5: save_thin_model(scratch / T5, THIN_T5),
        VISION: save_thin_model(vision, {"text_config": text, "vision_config": tower, "scale_factor": 2}, SMOLVLM),
        RERANKER: save_thin_model(scratch / RERANKER, THIN_ENCODER, CROSS_ENCODER),
        EMBEDDER: save_thin_model(scratch / EMBEDDER, THIN_ENCODER | {"architectures": ["BertModel"]}, CROSS_ENCODER),
    }


def _write_config(files: Files, others: dict[str, Path]) -> None:
    main = {"model": files.model, "prefix_store_path": files.prefixes, "prompt_cache_size_mb": 4}
    main |= {"allow_lora_loading": True, "lora_modules": f"kept={files.adapters / '0'}"}
    tables = {MAIN: main, ON_DEMAND: {"model": files.model, "on_demand": True}}
    tables |= {name: {"model": folder} for name, folder in others.items()}
    lines = [f"max_model_len = {LENGTH}"]
    for name, table in tables.items():
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(value, default=str)}" for key, value in table.items())]
    files.config.write_text("\n".join(lines))


def _write_models(files: Files, kind: str) -> None:
    """`numbers` gives -(X + 1), through Python and ONNX. `story` gives a language model's text in capitals.

    `total` gives the sum of a sequence's values so far.
    """

    def write(name: str, config: str, file: str = ".keep", content: bytes = b"") -> None:
        (folder := files.repository / f"{kind}{name}" / "1").mkdir(parents=True)
        (folder / file).write_bytes(content)
        folder.with_name("config.pbtxt").write_text(config)

    def port(side: str, name: str, datatype: str, size: int = -1) -> str:
        return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{size}] }}\n'

    def step(name: str, takes: dict[str, str], gives: dict[str, str]) -> str:
        pairs = [("input", *pair) for pair in takes.items()] + [("output", *pair) for pair in gives.items()]
        maps = " ".join(f'{side}_map {{ key: "{own}" value: "{other}" }}' for side, own, other in pairs)
        return f'step {{ model_name: "{kind}{name}" model_version: -1 {maps} }}\n'

    numbers = "max_batch_size: 8\n" + port("input", "X", "FP32") + port("output", "Y", "FP32")
    write("step", f"{numbers}dynamic_batching {{}}", "model.py", MODEL_PY.format("x + 1").encode())
    negate = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> negate (float[N, M] X) => (float[N, M] Y) { Y = Neg(X) }'
    )
    cached = "dynamic_batching {} response_cache { enable: true }"
    write("negate", numbers + cached, "model.onnx", negate.SerializeToString())
    steps = step("step", {"X": "X"}, {"Y": "more"}) + step("negate", {"X": "more"}, {"Y": "Y"})
    few = 'parameters { key: "max_queue_size" value { string_value: "8" } }'
    write("numbers", f'platform: "ensemble"\n{numbers}{few}\nensemble_scheduling {{ {steps} }}')
    scalars = "max_batch_size: 8\n" + port("input", "X", "FP32", 1) + port("output", "Y", "FP32", 1)
    write("total", scalars + SEQUENCE_BATCHING, "model.py", TOTAL_PY.encode())

    settings = {"model": str(files.model), "max_model_len": LENGTH}
    write("writer", "instance_group { kind: KIND_CPU }", "model.json", json.dumps(settings).encode())
    text = port("output", "Y", "STRING")
    write(
        "shout", port("input", "X", "STRING") + text, "model.py", MODEL_PY.format("np.array([x[0].upper()])").encode()
    )
    inputs = {"text_input": "STRING", "sampling_parameters": "STRING", "stream": "BOOL"}
    ports = "".join(port("input", name, datatype, 1) for name, datatype in inputs.items()) + text
    steps = step("writer", {name: name for name in inputs}, {"text_output": "text"})
    steps += step("shout", {"X": "text"}, {"Y": "Y"})
    write("story", f'platform: "ensemble"\n{ports}ensemble_scheduling {{ {steps} }}')
