"""A multimodal model of transformers as llama.cpp's converter lays it out: a text model's file, and an mmproj file."""

import re
from types import SimpleNamespace

import gguf
import numpy as np

from tests.support.gguf_files import Kind, write_gguf

PROJECTOR_TYPES = {"idefics3": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
MARKERS = ["<pad>", "<image>", "<fake_token_around_image>", "<|image_pad|>", "<start_of_image>", "<end_of_image>"]
MARKERS += ["<|image>", "<|image|>", "<image|>"]
_TEXT_MODEL = re.compile(r"model\.(language|text)_model\.")
_RENAMED = {
    r"^model\.(visual|vision_tower|vision_model)\.(embeddings\.|encoder\.|patch_embedder\.)?": "v.",
    r"^v\.(layers|blocks)\.": "v.blk.",
    r"\.linear\.weight": ".weight",
    r"self_attn\.(o|out)_proj|attn\.proj": "attn_out",
    r"(self_)?attn\.(qkv|[qkv]_norm|[qkv])(_proj)?": r"attn_\2",
    r"mlp\.(up_proj|(linear_)?fc1)": "ffn_up",
    r"mlp\.(down_proj|(linear_)?fc2)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"\.(layer_norm1|norm1|input_layernorm)": ".ln1",
    r"\.(layer_norm2|norm2|pre_feedforward_layernorm)": ".ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"v\.(post_layernorm|merger\.norm)": "v.post_ln",
    r"(v\.(patch_embedding|patch_embed\.proj|input_proj)|.*patch_dense)\.": "v.patch_embd.",
    r"(v\.position_embedding_table|.*pos_embedding)$": "v.position_embd.weight",
    r"v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r".*patch_ln": "v.patch_norm.",
    r".*pos_norm": "v.patch_norm.3",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r".*modality_projection\.proj": "mm.model.fc",
    r".*(mm_input_projection_|embedding_projection\.)": "mm.input_projection.",
    r".*mm_soft_emb_norm": "mm.soft_emb_norm",
}


def write_text_model(path, model, markers=MARKERS):
    state = {
        _TEXT_MODEL.sub("model.", name): tensor
        for name, tensor in model.state_dict().items()
        if _TEXT_MODEL.match(name) or name == "lm_head.weight"
    }
    config = model.config.text_config
    config.tie_word_embeddings = model.config.tie_word_embeddings
    vocabulary = {"tokens": ["a", "b", "ab", *markers], "token_type": [1, 1, 1, *[3] * len(markers)]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return write_gguf(path, SimpleNamespace(config=config, state_dict=lambda: state), metadata=metadata)


def write_mmproj(path, model, kind=Kind.F32, metadata=None, change=lambda tensors: tensors):
    """`kind` is the type of the blocks' matrices, where their rows suit it. `change` may edit the tensors."""
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in (_metadata(model.config) | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in change(dict(_tensors(model))).items():
        is_matrix = values.ndim == 2 and ".blk." in name and values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        own = kind if is_matrix else Kind.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(config):
    vision = config.vision_config.to_dict()
    keys = {
        "embedding_length": vision.get("mm_embed_dim") or vision["hidden_size"],
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": vision.get("depth") or vision.get("num_hidden_layers", 0),
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": 1e-6,
        "image_size": vision.get("image_size", 224),
        "patch_size": vision["patch_size"],
        "projection_dim": config.text_config.hidden_size,
        "image_mean": [0.25, 0.5, 0.75],
        "image_std": [0.5, 0.5, 0.5],
    }
    if config.model_type == "idefics3":
        keys["projector.scale_factor"] = config.scale_factor
    if config.model_type.startswith("qwen3_vl"):
        keys["is_deepstack_layers"] = [layer in vision["deepstack_visual_indexes"] for layer in range(vision["depth"])]
    kind = PROJECTOR_TYPES.get(config.model_type, "qwen3vl_merger")
    named = {"clip.vision.projector_type" if "gemma4" in kind else "clip.projector_type": kind}
    return {f"clip.vision.{key}": value for key, value in keys.items()} | named | {"clip.has_vision_encoder": True}


def _tensors(model):
    for original, tensor in model.state_dict().items():
        if _TEXT_MODEL.match(original) or original == "lm_head.weight":
            continue
        name = original
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        values = np.atleast_1d(tensor.numpy())
        if level := re.match(r"v\.deepstack_merger_list\.(\d)\.(linear_)?", name):
            layer = model.config.vision_config.deepstack_visual_indexes[int(level[1])]
            name = f"v.deepstack.{layer}.{name[level.end() :]}"
        if values.ndim == 5:
            yield f"{name}.1", values[:, :, 1]
            values = values[:, :, 0]
        elif "soft_emb_norm" in name:
            values = values + 1
        elif "input_proj." in original:
            patch = model.config.vision_config.patch_size
            values = values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
        elif "patch_ln1" in original or "patch_dense.weight" in original:
            values = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
        elif original.endswith("pos_embedding"):
            values = values.swapaxes(0, 1)
        yield name, values
