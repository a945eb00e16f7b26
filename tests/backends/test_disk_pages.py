"""Real pages through the disk cache and its threads, on both back ends, and the identity of a model."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from forebay.backends.choice import open_model
from forebay.backends.cpu import library
from forebay.backends.cpu.backend import CpuBackend
from forebay.backends.protocol import SamplingParams
from forebay.backends.torch.devices import Device
from forebay.config.options import Precision
from forebay.engine.cache.disk import cache, identity, restorer
from forebay.engine.cache.disk.identity import model_identity
from forebay.engine.cache.disk.store import PageStore
from forebay.engine.loop import Engine
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import FAMILIES, save_random
from tests.support.devices import GPU, kv_pages, open_torch, triton_device
from tests.support.engines import answer, complete, generate, open_backend
from tests.support.server import until
from tests.support.towers import save_idefics

PAGES = 200


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("gemma3", "qwen3_5")}
    for name, folder in folders.items():
        family, config = FAMILIES[name]
        save_random(folder, family, "float16", **config)
    return folders


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("kind", ["CPU", "PyTorch", GPU])
def test_pages_from_the_disk_give_the_same_bits(folders, name, kind, tmp_path, monkeypatch):
    """The penalty counts the prompt's tokens, whose ids the PyTorch back end keeps in the pages."""
    monkeypatch.setattr(cache, "MIN_TOKENS", 100)
    monkeypatch.setattr(restorer, "MAX_LAG_SECONDS", 100)
    prompt = np.random.default_rng(0).integers(0, 211, 131).tolist()
    params = SamplingParams(seed=1, repetition_penalty=5)
    request = generate(0, prompt, max_tokens=3, params=params, logprobs=5, final_scores=True)
    if kind == "CPU":
        opened = open_backend(folders[name])
    else:
        device = triton_device() if kind == "GPU" else Device()
        opened = nullcontext(open_torch(folders[name], device, batch_invariant=True))

    def run(backend):
        kv_pages(backend)[:PAGES] = np.nan
        if backend.overlaps:
            backend.buffers.kv.token_ids[: PAGES * backend.page_tokens] = 0
        engine = Engine(backend, PAGES, 1, store=PageStore(tmp_path, 1 << 30, "model", backend.page_bytes))
        updates = complete(engine, [request])[0]
        until(lambda: not (engine.step() or engine.scheduler.cache.tier.take_stats().writing))
        return answer(updates, request), updates[0].cached_tokens

    with opened as backend:
        cold, cached = run(backend)
        assert cached == 0
        assert run(backend) == (cold, 128)


def identity_of(folder, max_model_len=None, one_group=False, max_view_tokens=0, **precision):
    files = open_model(folder, max_model_len, max_view_tokens=max_view_tokens)
    sizes = {"sequences": 1, "max_kv_bytes": 1 << 24, "one_group": one_group}
    return model_identity(folder, files, CpuBackend(*files, precision=Precision(**precision), threads=1, **sizes))


def test_the_identity_changes_with_all_that_changes_a_page(folders, tmp_path, monkeypatch):
    original = folders["gemma3"]
    folder = shutil.copytree(original, tmp_path / "moved")
    sources = tmp_path / "sources"
    (sources / "models").mkdir(parents=True)
    monkeypatch.setattr(identity, "SOURCE_ROOT", sources)
    found = [identity_of(original)]
    assert identity_of(folder, max_model_len=500) == found[0]
    for precision in ({"quantize": "int8"}, {"kv_cache_dtype": "int8"}, {"dtype": "float32"}, {"one_group": True}):
        found.append(identity_of(folder, **precision))

    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    found.append(identity_of(folder))
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["full_attention"] = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 5000.0}
    (folder / "config.json").write_text(json.dumps(config))
    found += [identity_of(folder), identity_of(folder, max_model_len=2000)]
    (sources / "models" / "new.py").touch()
    found.append(identity_of(folder))
    monkeypatch.setattr(library, "key", lambda: "other kernels")
    found.append(identity_of(folder))
    assert len(set(found)) == len(found)


def test_the_identity_changes_with_the_scaling_of_pixels(tmp_path):
    save_idefics(tmp_path)
    found = []
    for mean in 0.5, 0.25, 0.5:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean}))
        found.append(identity_of(tmp_path, max_view_tokens=1))
    assert found[0] == found[2] != found[1]


def test_the_identity_is_the_same_whether_or_not_this_start_packed_the_weights(folders):
    folder = folders["gemma3"]
    with open_backend(folder) as backend:
        assert model_identity(folder, open_model(folder), backend) == identity_of(folder)


def test_weights_that_change_during_a_start_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3"], tmp_path / "model")
    files = open_model(folder)
    backend = CpuBackend(*files, precision=Precision(), threads=1, sequences=1, max_kv_bytes=1 << 24)
    (folder / "model.safetensors").touch()
    with pytest.raises(StartupError, match="changed while it was being read"):
        model_identity(folder, files, backend)
