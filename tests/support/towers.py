"""Small random checkpoints with vision towers, and running a tower on either back end."""

import copy
from itertools import pairwise

import numpy as np

from forebay.backends.protocol import ViewChunk
from tests.support.checkpoints import SMALL, scatter

IMAGE_TOKEN = 210
SIGLIP = {
    "hidden_size": 66,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "patch_size": 3,
}
IDEFICS = {
    "idefics3": {"scale_factor": 2, "vision_config": SIGLIP | {"image_size": 78}},
    "smolvlm": {"scale_factor": 3, "vision_config": SIGLIP | {"image_size": 82}},
}
"""They have 26 and 27 patches on a side, as Idefics3 and SmolVLM 2.2B have. Two views overflow a batch."""


def save_multimodal(folder, model_type, text_config=(), dtype="float32", **config):
    """Saves a random model with its tower, and returns it in float32. `text_config` adds to `SMALL`."""
    import torch
    import transformers

    torch.manual_seed(0)
    text = SMALL | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | dict(text_config)
    settings = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config | {"text_config": text}))
    model = transformers.AutoModelForImageTextToText.from_config(settings)
    scatter(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    loader = transformers.AutoModelForImageTextToText
    return loader.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()


def save_idefics(folder, model_type="idefics3", **config):
    fields = IDEFICS[model_type] | {"image_token_id": IMAGE_TOKEN, "pad_token_id": 0}
    return save_multimodal(folder, model_type, **fields | config)


def random_view(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def run_tower(backend, views, steps=1, seed=0):
    """Returns each view's output, [tokens, output width]. The views share steps, as many as fit the tower's pool.

    Their pages are chosen at random, and so are the cuts that divide each one's tiles among that many `steps`.
    """
    rng = np.random.default_rng(seed)
    vision = backend.shape.vision
    outputs = []
    waiting = list(views)
    while waiting:
        free = rng.permutation(backend.tower_pages).tolist()
        together = []
        while waiting and (pages := -(-vision.patches(waiting[0].shape[:2]) // backend.page_tokens)) <= len(free):
            together.append((waiting.pop(0), [free.pop() for _ in range(pages)]))
        assert together, "The view is larger than the tower's pool."
        for chunks in zip(*(_chunks(vision, view, table, steps, rng) for view, table in together), strict=True):
            if step := [chunk for chunk in chunks if chunk.start < chunk.end]:
                backend.encode_views(step)
                backend.submit([])()
        outputs += [backend.read_view(view.shape[:2], table) for view, table in together]
    return [np.frombuffer(output, np.float32).reshape(-1, vision.output_width) for output in outputs]


def _chunks(vision, view, table, steps, rng):
    size = view.shape[:2]
    cuts = [0, *sorted(rng.integers(0, vision.tiles(size), steps - 1).tolist()), vision.tiles(size)]
    for start, end in pairwise(cuts):
        yield ViewChunk(size, table, start, end, view.tobytes() if start < vision.first_pass_tiles(size) else b"")


def assert_same_bits_however_cut(backend, views, expected=None):
    """Compares views that share steps and are cut at random with `expected`, or with each one alone and whole."""
    expected = expected or [run_tower(backend, [view])[0] for view in views]
    assert all(np.isfinite(each).all() and each.any() for each in expected)
    for steps in 1, 3, 17:
        for found, alone in zip(run_tower(backend, views, steps, seed=steps), expected, strict=True):
            assert np.array_equal(found, alone)
