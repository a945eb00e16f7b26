"""A fake model that takes images, with SmolVLM's tokenizer and chat template, and small files to send it."""

import base64
import io
import json
import shutil

import numpy as np
from PIL import Image

from tests.support.checkpoints import hub_folder
from tests.support.fake_model import CONFIG

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_ID = 49190
TILE = 32
VIEW_TOKENS = 16
PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 3 * TILE},
    "max_image_size": {"longest_edge": TILE},
}


def save_fake_vision(folder):
    """An image becomes up to nine tiles and a global view. Serve the folder with `InProcessServer`."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "dtype": "bfloat16",
        "eos_token_id": CONFIG["eos_token_id"],
        "scale_factor": 2,
        "text_config": CONFIG | {"vocab_size": 49280},
        "vision_config": vision | {"image_size": TILE, "patch_size": 4},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(hub_folder(SMOLVLM) / name, folder / name)
    return folder


def noise(width=64, height=48, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(picture, format="PNG"):
    file = io.BytesIO()
    picture.save(file, format)
    return file.getvalue()


def image_url(data, **fields):
    """Return the part of a chat completion's message that holds a file."""
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"} | fields,
    }
