"""Small random Gemma checkpoints with vision towers, and transformers' inputs for prompts with pictures."""

import json

import numpy as np

from tests.support.checkpoints import GEMMA, GEMMA4, KEYS_AS_VALUES, PER_LAYER, SHARED_KV
from tests.support.towers import IMAGE_TOKEN, SIGLIP, save_multimodal

BEGIN_IMAGE = IMAGE_TOKEN - 2
END_IMAGE = IMAGE_TOKEN - 1
SOFT_TOKENS = 70
"""This is Gemma 4's smallest budget. Its images and Gemma 3's 64 tokens are longer than the models' window."""
_TOWER = {"intermediate_size": 75, "num_hidden_layers": 3, "patch_size": 2, "position_embedding_size": 300}
_SMALLER = {"hidden_size": 66, "num_attention_heads": 2, "num_key_value_heads": 2, "use_clipped_linears": True}
_LARGER = {"hidden_size": 50, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 72, "standardize": True}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
_NO_PER_LAYER = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 211}
GEMMAS = {
    "gemma3": (
        "gemma3",
        GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2},
        SIGLIP | {"hidden_size": 144, "num_attention_heads": 2, "image_size": 96, "vision_use_head": False},
    ),
    "gemma4-clamped": ("gemma4", GEMMA4 | SHARED_KV | PER_LAYER, _TOWER | _SMALLER),
    "gemma4-standardized": ("gemma4", GEMMA4 | SHARED_KV | _NO_PER_LAYER | _BIDIRECTIONAL, _TOWER | _LARGER),
    "gemma4-unified": (
        "gemma4_unified",
        GEMMA4
        | KEYS_AS_VALUES
        | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
        | {"num_hidden_layers": 3},
        {"patch_size": 2, "mm_embed_dim": 50, "output_proj_dims": 50, "mm_posemb_size": 90},
    ),
}
"""Each entry is a model type, its text model's fields, and its tower's. The towers have the real sizes of heads."""


def save_gemma(folder, name, dtype="float32", **text_fields):
    """Saves one of `GEMMAS` with its image processor's settings, and returns it in float32."""
    model_type, text, vision = GEMMAS[name]
    if model_type == "gemma3":
        fields = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 64}
    else:
        fields = {"image_token_id": IMAGE_TOKEN, "audio_config": None}
    oracle = save_multimodal(folder, model_type, text | text_fields, dtype, vision_config=vision, **fields)
    settings = json.loads(image_processor(oracle).to_json_string())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    return oracle


def save_tokenizer(folder, model_type):
    """Saves a tokenizer whose words are their own ids, as `7 12`, with the family's three tokens for images."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    gemma3 = model_type == "gemma3"
    markers = (
        ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
        if gemma3
        else ["<|image>", "<image|>", "<|image|>"]
    )
    words = [*map(str, range(BEGIN_IMAGE)), *markers]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    placeholder = markers[0] if gemma3 else markers[2]
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        f"{{{{ '{placeholder}' if part.type == 'image' else part.text }}}} "
        "{% endfor %}{% endfor %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def image_processor(oracle):
    """`gemma4_unified`'s own needs torchvision. It is Gemma 4's, with each group of patches joined into one."""
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    vision = oracle.config.vision_config
    if oracle.config.model_type == "gemma3":
        return Gemma3ImageProcessorPil(size={"height": vision.image_size, "width": vision.image_size})
    pooling = vision.pooling_kernel_size if oracle.config.model_type == "gemma4" else 1
    patch = vision.patch_size * vision.pooling_kernel_size // pooling
    return Gemma4ImageProcessorPil(patch_size=patch, pooling_kernel_size=pooling, max_soft_tokens=SOFT_TOKENS)


def oracle_inputs(oracle, ids, pictures):
    """Returns the model's arguments for a prompt whose image tokens stand for these pillow images."""
    import torch

    processed = image_processor(oracle)(images=pictures, return_tensors="pt")
    types = "token_type_ids" if oracle.config.model_type == "gemma3" else "mm_token_type_ids"
    inputs = {name: processed[name] for name in ("pixel_values", "image_position_ids") if name in processed}
    return inputs | {"input_ids": torch.tensor([ids]), types: torch.tensor(np.equal([ids], IMAGE_TOKEN)).long()}
