"""Small random checkpoints of Qwen3-VL and Qwen3.5 with their towers, and a prompt with pictures for them."""

import io
from typing import NamedTuple

import numpy as np
import PIL.Image

from forebay.engine.messages import ImageSpan
from forebay.inputs.images import Image, load_processor
from tests.support.checkpoints import DELTA_NET
from tests.support.towers import IMAGE_TOKEN, random_view, save_multimodal

MAX_VIEW_TOKENS = 80
VISION = {"depth": 3, "hidden_size": 72, "intermediate_size": 75, "num_heads": 2, "out_hidden_size": 60}
VISION |= {"patch_size": 3, "num_position_embeddings": 49}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
"""With so small a base, a wrong position shows at every frequency."""
ATTENTION = {"head_dim": 32, "rope_parameters": MROPE | {"mrope_section": [7, 5, 4]}}
HYBRID = DELTA_NET | {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
MODELS = {
    "qwen3_vl": (ATTENTION | {"num_hidden_layers": 3}, {"deepstack_visual_indexes": [1, 0]}),
    "qwen3_vl_moe": (ATTENTION | EXPERTS, {"deepstack_visual_indexes": [0, 1, 2]}),
    "qwen3_5": (HYBRID, {}),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 33}, {}),
}
"""The fields of each text model and tower. The mixture has more levels of DeepStack than it has layers."""
SIZES = (131, 77), (20, 58), (5, 70)
"""The first picture is shrunk. The others have fewer rows of patches than the position table, and more columns."""


def save_qwen_vl(folder, model_type, dtype="float32"):
    """Saves the model and its image processor, and returns transformers' copies of both."""
    from transformers import Qwen2VLImageProcessorPil

    text, vision = MODELS[model_type]
    oracle = save_multimodal(folder, model_type, text, dtype, vision_config=VISION | vision, image_token_id=IMAGE_TOKEN)
    size = {"shortest_edge": 4 * 36, "longest_edge": MAX_VIEW_TOKENS * 36}
    processor = Qwen2VLImageProcessorPil(patch_size=VISION["patch_size"], size=size)
    processor.save_pretrained(folder)
    return oracle, processor


class Prompt(NamedTuple):
    ids: list[int]
    spans: tuple[ImageSpan, ...]
    views: list[np.ndarray]
    pictures: list[PIL.Image.Image]


def prompt_with_pictures(folder, sizes=SIZES):
    """Returns random text around random pictures, which Forebay's processor has resized."""
    processor = load_processor(folder)
    rng = np.random.default_rng(0)
    ids = rng.integers(3, 200, 5).tolist()
    spans, views, pictures = [], [], []
    for index, size in enumerate(sizes):
        pictures.append(PIL.Image.fromarray(random_view(*size, seed=index)))
        file = io.BytesIO()
        pictures[-1].save(file, "PNG")
        image = Image.from_bytes(file.getvalue(), "image")
        layout = processor.layout(image.width, image.height)
        [view] = layout.views
        digest = processor.digest(image, layout, 0)
        spans.append(ImageSpan(len(ids), view.tokens, digest, (view.height, view.width), view.grid, index))
        views += processor.pixels(image, layout)
        ids += [IMAGE_TOKEN] * view.tokens + rng.integers(3, 200, 2 + 3 * index).tolist()
    return Prompt(ids, tuple(spans), views, pictures)


def oracle_inputs(processor, prompt):
    import torch

    ids = torch.tensor([prompt.ids])
    pixels = processor(prompt.pictures, return_tensors="pt")
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int(), **pixels}
