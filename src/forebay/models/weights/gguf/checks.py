"""The refusals that need only headers, so that they come before a download as well as before loading."""

from collections.abc import Sequence

from forebay.models.config import SERVED_TASKS
from forebay.models.weights.gguf import vocabulary
from forebay.models.weights.gguf.architectures import ARCHITECTURES, find_architecture
from forebay.models.weights.gguf.architectures.base import under
from forebay.models.weights.gguf.blocks import KINDS
from forebay.models.weights.gguf.header import Header
from forebay.models.weights.gguf.index import StoredTensor
from forebay.models.weights.gguf.widening import WIDENED
from forebay.runtime.errors import StartupError

_REFETCH_PARTS = "Download all the parts again, from one folder of one repository."
_OLLAMA_ARCHITECTURES = {"gptoss"}
"""Ollama's names for architectures that Forebay runs under others. Their tensors have other names and layouts too."""
_ENCODER_PREFIXES = "v.", "a.", "mm."
"""Ollama keeps a model's image and audio encoders in its file, whereas llama.cpp gives them a file of their own."""


def join_parts(names: Sequence[str], headers: Sequence[Header]) -> Header:
    """Returns the header of the whole model. Only the first part has its metadata."""
    metadata = headers[0].metadata
    count = metadata.get("split.count") or 1
    if len(headers) == 1 and count > 1:
        raise StartupError(
            f"It is part {metadata.get('split.no', 0) + 1} of {count}, and its name does not lead to the others. "
            f"Put all the parts in one folder, with names that end as in -00001-of-{count:05}.gguf."
        )
    expected = metadata.get("split.tensors.count")
    tensors: dict[str, StoredTensor] = {}
    for number, (name, header) in enumerate(zip(names, headers, strict=True)):
        split = under("split.", header.metadata)
        if len(headers) > 1 and (split.get("no"), split.get("count")) != (number, len(headers)):
            raise StartupError(
                f"The header of {name} does not call it part {number + 1} of {len(headers)}. {_REFETCH_PARTS}"
            )
        if split.get("tensors.count") != expected or not tensors.keys().isdisjoint(header.tensors):
            raise StartupError(
                f"{name} belongs to another model than {names[0]}, or to another split. {_REFETCH_PARTS}"
            )
        tensors |= header.tensors
    if len(headers) > 1 and expected not in (None, len(tensors)):
        raise StartupError(f"Its parts hold {len(tensors)} tensors, but should hold {expected}. {_REFETCH_PARTS}")
    return Header(metadata, tensors)


def refuse_unusable(header: Header) -> None:
    metadata = header.metadata
    name = str(metadata.get("general.architecture"))
    if name == "clip" or metadata.get("general.type") == "mmproj":
        raise StartupError(
            "It is the image or audio encoder of a model. Serve the other GGUF file, which lies beside it, "
            "and give this one with --mmproj."
        )
    if metadata.get("general.type") == "adapter":
        raise StartupError(
            "It is a LoRA adapter. Serve its base model, and give --lora-modules a folder that peft saved."
        )
    holds_encoder = any(tensor.startswith(_ENCODER_PREFIXES) for tensor in header.tensors)
    if name in _OLLAMA_ARCHITECTURES or (name in ARCHITECTURES and holds_encoder):
        raise StartupError(
            "It has the layout of Ollama's own converter, which Forebay does not read. "
            "Choose a GGUF file of this model that llama.cpp's converter made, or its safetensors."
        )
    find_architecture(name)
    if metadata.get(f"{name}.pooling_type", 0) > 0:
        raise StartupError(f"It sets {name}.pooling_type, so it is an embedding model or a reranker. {SERVED_TASKS}")
    if under("prism.hadamard.", metadata):
        raise StartupError(
            "Its weights are rotated (prism.hadamard), which Forebay does not implement. Choose another quantization."
        )
    refuse_unknown_types(header)
    vocabulary.refuse_unknown(metadata)


def refuse_unknown_types(header: Header) -> None:
    for tensor_name, tensor in header.tensors.items():
        if tensor.kind not in KINDS and tensor.kind not in WIDENED:
            raise StartupError(
                f"{tensor_name} is stored as {tensor.kind}. Choose another quantization, such as Q4_K_M or Q8_0. "
                f"Forebay reads {', '.join(KINDS | WIDENED)}."
            )
