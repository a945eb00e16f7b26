"""Reads the files in which sentence-transformers describes a model's pooling, further layers and prompts."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, cast

import msgspec

from forebay.models.config import Count
from forebay.models.files import read_json
from forebay.models.layers import Weight
from forebay.models.pooling import ACTIVATIONS, Dense, HeadLayer, LayerNorm, PoolingHead, ScoreActivation
from forebay.runtime.errors import StartupError

MODULES = "modules.json"
SETTINGS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
MODULE_WEIGHTS = "model.safetensors"
LAYER_KINDS = "Dense", "LayerNorm"
LAYER_CONFIGS = [f"*{kind}/config.json" for kind in LAYER_KINDS]
LAYER_WEIGHTS = [f"*{kind}/{MODULE_WEIGHTS}" for kind in LAYER_KINDS]
FILES = [MODULES, SETTINGS, PROMPTS, "*Pooling/config.json", *LAYER_CONFIGS, "tokenizer_config.json"]
MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
"""Each pooling mode, with the flag that older folders have for it."""


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _SentenceBertConfig(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _PromptConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _DenseConfig(msgspec.Struct):
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None
    use_residual: bool = False


def module_kinds(folder: Path) -> list[str]:
    """Returns the classes of the folder's modules, or none if sentence-transformers did not save it."""
    return [module.kind for module in _read_optional(folder / MODULES, list[_Module])]


def read_modules(folder: Path, head: PoolingHead) -> PoolingHead:
    """Gives a bare model's head the pooling and the layers that the folder's modules describe."""
    modules = _read_optional(folder / MODULES, list[_Module])
    kinds = [module.kind for module in modules]
    normalized = kinds[-1] == "Normalize"
    further = modules[2 : -1 if normalized else None]
    if kinds[:2] != ["Transformer", "Pooling"] or any(module.kind not in LAYER_KINDS for module in further):
        served = "Transformer and Pooling, then any of Dense and LayerNorm, and perhaps Normalize"
        raise _unsupported(MODULES, f"the modules {', '.join(kinds)}", served)
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise StartupError(f"{MODULES} has the path {module.path!r}. A module must be inside the model's folder.")
    pooling = read_json(folder / modules[1].path / "config.json", dict[str, Any])
    include_prompt = bool(pooling.get("include_prompt", True))
    head = replace(head, mode=_mode(modules[1], pooling), normalized=normalized, include_prompt=include_prompt)
    for module in further:
        head = _with_layer(head, folder, module)
    return head


def read_input_settings(folder: Path, head: PoolingHead) -> PoolingHead:
    """Gives the head the folder's prompts and its limits on the input and the output."""
    settings = _read_optional(folder / SETTINGS, _SentenceBertConfig)
    max_tokens = settings.max_seq_length or _read_optional(folder / "tokenizer_config.json").get("model_max_length")
    config = _read_optional(folder / PROMPTS, _PromptConfig)
    prompts = {name: text or "" for name, text in (config.prompts or {}).items()}
    if config.default_prompt_name and config.default_prompt_name not in prompts:
        raise StartupError(
            f"{PROMPTS} has the default_prompt_name {config.default_prompt_name!r}, but no such prompt. Mend that file."
        )
    return replace(
        head,
        lower_case=settings.do_lower_case,
        max_tokens=max_tokens if isinstance(max_tokens, int) else None,
        prompts=prompts,
        default_prompt=config.default_prompt_name or None,
        default_dimensions=min(config.truncate_dim, head.outputs) if config.truncate_dim else None,
    )


def named_activation(folder: Path, config: dict[str, Any]) -> ScoreActivation | None:
    """Returns the activation that a cross-encoder was saved with. Each version of the library has its own place."""
    section = config.get("sentence_transformers")
    name = (
        _read_optional(folder / PROMPTS, _PromptConfig).activation_fn
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    if not name:
        return None
    return cast(ScoreActivation, _activation("The cross-encoder", str(name), ["sigmoid", "softmax", "identity"]))


def _with_layer(head: PoolingHead, folder: Path, module: _Module) -> PoolingHead:
    path = PurePosixPath(module.path)
    width = head.outputs
    layer: HeadLayer
    if module.kind == "LayerNorm":
        layer = LayerNorm(Weight(f"{path}/norm.weight", (width,)), 1e-5, Weight(f"{path}/norm.bias", (width,)))
    else:
        file = f"{path}/config.json"
        config = read_json(folder / file, _DenseConfig)
        if config.use_residual:
            raise _unsupported(file, "use_residual", "Dense modules without it")
        activation = _activation(file, config.activation_function, list(ACTIVATIONS))
        layer = Dense.named(f"{path}/linear", width, config.out_features, activation, config.bias)
        width = config.out_features
        if config.module_output_name == "scores":
            head = replace(head, labels=tuple(f"LABEL_{index}" for index in range(width)))
    return replace(head, outputs=width, layers=(*head.layers, layer), files=(*head.files, f"{path}/{MODULE_WEIGHTS}"))


def _activation(where: str, torch_class: str, known: list[str]) -> str:
    name = torch_class.rpartition(".")[2].lower()
    if not torch_class.startswith("torch.") or name not in known:
        raise _unsupported(where, f"the activation {torch_class}", f"one of {', '.join(known)}")
    return name


def _read_optional(path: Path, kind: Any = dict[str, Any]) -> Any:
    return read_json(path, kind) if path.exists() else kind()


def _mode(module: _Module, config: dict[str, Any]) -> str:
    flags = [name.removeprefix("pooling_mode_") for name in config if name.startswith("pooling_mode_") and config[name]]
    named = config.get("pooling_mode") or flags
    for mode, flag in MODES.items():
        if named in (mode, [mode], [flag]):
            return mode
    raise _unsupported(f"{module.path}/config.json", f"the pooling mode {named}", f"one of {', '.join(MODES)}")


def _unsupported(file: str, what: str, instead: str) -> StartupError:
    return StartupError(f"{file} has {what}, which Forebay does not implement. Use a model that has {instead}.")
