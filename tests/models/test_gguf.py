"""GGUF files, against the gguf package's own decoding and against transformers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from benchmarks.backend import divergence
from forebay import models
from forebay.models.hub import locate
from forebay.models.registry import build_model
from forebay.models.weights.gguf import config as gguf_config
from forebay.models.weights.gguf import folder as gguf_folder
from forebay.models.weights.gguf.index import StoredTensor
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import save_random
from tests.support.engines import open_backend
from tests.support.gguf_files import AWKWARD_TEXT as TEXT
from tests.support.gguf_files import Kind, logits, smol_vocabulary, write_gguf
from tests.support.server import HELLO, forebay, serving

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.models.weights.gguf.folder.cache_folder", lambda: tmp_path / "cache")


@pytest.mark.usefixtures("describing_in_process")
@pytest.mark.parametrize("scaling", ["llama3", "yarn"])
def test_scaled_rotary_embeddings(tmp_path, scaling):
    own = {"factor": 4.0, "original_max_position_embeddings": 175}
    own |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if scaling == "llama3" else {}
    model = save_random(tmp_path, dtype="float32", rope_parameters={"rope_type": scaling, "rope_theta": 5000.0} | own)
    divisors = (5000 ** -(np.arange(5) / 5) / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    more = {"rope_freqs.weight": divisors} if scaling == "llama3" else {}
    np.testing.assert_allclose(*logits(write_gguf(tmp_path / "model.gguf", model, more=more), model), atol=3e-4)


def rotary_of(divisors=None, **settings):
    sizes = {"embedding_length": 8, "feed_forward_length": 8, "block_count": 1, "attention.head_count": 1}
    own = sizes | {"context_length": 700} | {f"rope.{key.replace('__', '.')}": value for key, value in settings.items()}
    tensors = {"token_embd.weight": StoredTensor("F32", (3, 8), 0, 0)}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in own.items()}
    return build_model(gguf_config.model_config(metadata, tensors, divisors)).attentions[0].rotary


@pytest.mark.parametrize(
    ("settings", "slowed_by", "magnitude"),
    [
        ({"scaling__factor": 4.0}, 4, 1),
        ({"scale_linear": 4.0}, 4, 1),
        ({"scaling__factor": 2.0, "scale_linear": 4.0}, 2, 1),
        ({"scaling__type": "linear", "scale_linear": 4.0, "scaling__finetuned": True}, 4, 1),
        ({"scaling__type": "none", "scaling__factor": 4.0, "scale_linear": 4.0}, 1, 1),
        ({"scaling__type": "linear", "scaling__factor": 0.0}, 1, 1),
        ({"scaling__type": "yarn", "scaling__original_context_length": 175}, 1, 1),
        ({"scaling__attn_factor": 0.8}, 1, 0.8),
        ({"scaling__factor": 2.0, "divisors": [1.0, 2.0, 3.0, 4.0]}, [2, 4, 6, 8], 1),
    ],
    ids=str,
)
def test_the_scaling_factor_is_read_as_llama_cpp_reads_it(settings, slowed_by, magnitude):
    rotary = rotary_of(**settings)
    np.testing.assert_allclose(rotary.frequencies, np.array([1, 0.1, 0.01, 0.001]) / slowed_by, rtol=1e-6)
    assert rotary.magnitude == magnitude


def test_the_factors_on_yarns_magnitude():
    def magnitude(**settings):
        return rotary_of(scaling__type="yarn", scaling__factor=4.0, **settings).magnitude

    default = float(1 + 0.1 * np.log(4))
    assert magnitude(scaling__attn_factor=0.5) == pytest.approx(default / 2)
    assert magnitude(scaling__yarn_attn_factor=default) == pytest.approx(default)
    assert magnitude(scaling__yarn_attn_factor=1 / default) == pytest.approx(1)
    with pytest.raises(StartupError, match=r"yarn_attn_factor is 0\.5"):
        magnitude(scaling__yarn_attn_factor=0.5)


@pytest.mark.usefixtures("describing_in_process")
def test_a_file_of_mixed_kinds_stays_quantized(tmp_path):
    kinds = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_output": "Q5_K", "ffn_gate": "Q4_0", "ffn_up": "Q8_0"}
    kinds |= {"ffn_down": "BF16", "token_embd": "F16"}
    model = save_random(tmp_path, dtype="float32", **WIDE)
    path = write_gguf(tmp_path / "blob", model, lambda name: Kind[kinds.get(name.split(".")[-2], "Q6_K")])
    assert divergence(*logits(path, model)) < 1e-3
    with open_backend(path) as backend:
        assert backend.footprint.weights < 1.1 * path.stat().st_size
    with pytest.raises(StartupError, match=r"quantized already.*--quantize"), open_backend(path, quantize="int4"):
        pass


def test_a_server_takes_its_tokenizer_and_template_from_the_file(tiny, tokenizer, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    path = write_gguf(tmp_path / "my model.gguf", model, metadata=smol_vocabulary())
    with serving(path, "--threads", 1, "--max-model-len", 200) as server:
        assert server.post("/tokenize", prompt=TEXT)["tokens"] == tokenizer.encode(TEXT)
        prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0].tolist()
        assert prompt + server.chat().choices[0].token_ids == expected
    assert "weights" in forebay("plan", path)[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"general.architecture": "deepseek2"}}, "'deepseek2'. Its latent attention"),
        ({"metadata": {"general.architecture": "glm-dsa"}}, "'glm-dsa'. Its sparse attention"),
        ({"metadata": {"general.architecture": "nemotron_h_moe"}}, "nearest that runs is Granite 4 H"),
        ({"metadata": {"general.architecture": "clip"}}, "image or audio encoder"),
        ({"metadata": {"general.architecture": "gptoss"}}, "Ollama's own converter"),
        ({"more": {"v.blk.0.attn_q.weight": np.ones(4, np.float32)}}, "Ollama's own converter"),
        ({"metadata": {"prism.hadamard.version": 1}}, "weights are rotated"),
        ({"metadata": {"tokenizer.ggml.pre": "other"}}, "tokenizer.ggml.pre is 'other'"),
        ({"metadata": {"llama.pooling_type": 3}}, "pooling_type, so it is an embedding model"),
        ({"metadata": {"split.count": 3}}, "part 1 of 3"),
        ({"metadata": {"llama.feed_forward_length": 9}}, "metadata implies"),
        ({"more": {"blk.0.extra.weight": np.ones(4, np.float32)}}, "blk.0.extra.weight"),
        ({"more": {"blk.2.attn_norm.weight": np.ones(256, np.float32)}}, "blk.2.attn_norm.weight"),
        ({"more": {"blk.1.attn_v.weight": None}}, "lacks blk.1.attn_v.weight"),
        ({"more": {"output_norm.weight": np.ones(256, np.int8)}}, "stored as I8"),
    ],
)
@pytest.mark.usefixtures("describing_in_process")
def test_what_cannot_run_is_refused_by_name(tmp_path, change, cause):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path, dtype="float32", **WIDE), **change)
    with pytest.raises(StartupError, match=cause):
        locate(str(path), None)


def test_a_file_is_described_again_when_it_or_the_cache_changes(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32"))
    index = locate(str(path), None) / "gguf.json"
    sound = index.read_bytes()
    for damage in index.unlink, lambda: index.write_bytes(sound.replace(b'"offset":', b'"offset":1')):
        damage()
        assert (locate(str(path), None) / "gguf.json").read_bytes() == sound
    with pytest.raises(StartupError, match=r"Name one, such as .*model\.gguf"):
        locate(str(tmp_path), None)
    for damaged in (path.read_bytes()[:-100], b"version 1 of a pointer to a large file"):
        path.write_bytes(damaged)
        with pytest.raises(StartupError, match="cut off, damaged or not GGUF"):
            locate(str(path), None)


def test_a_description_that_other_code_wrote_is_not_used(tmp_path, monkeypatch):
    path = tmp_path / "model.gguf"
    path.touch()
    code = shutil.copytree(Path(models.__file__).parent, tmp_path / "models")
    monkeypatch.setattr(models, "__file__", str(code / "__init__.py"))
    monkeypatch.setattr(gguf_folder, "_describe", lambda *_: dict.fromkeys(gguf_folder.FILES, b"old"))
    locate(str(path), None)
    monkeypatch.setattr(gguf_folder, "_describe", lambda *_: dict.fromkeys(gguf_folder.FILES, b"new"))
    assert (locate(str(path), None) / "config.json").read_bytes() == b"old"
    (code / "families/llama.py").write_text("# Another version.")
    assert (locate(str(path), None) / "config.json").read_bytes() == b"new"


def test_descriptions_are_few_and_need_no_cache(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32"))
    monkeypatch.setattr("forebay.models.weights.gguf.folder.MAX_FOLDERS", 1)
    (tmp_path / f"cache/gguf/{'0' * 32}/config.json").mkdir(parents=True)
    cached = locate(str(path), None)
    assert list(cached.parent.iterdir()) == [cached]
    monkeypatch.setattr("forebay.models.weights.gguf.folder.cache_folder", lambda: path)
    assert (locate(str(path), None) / "gguf.json").read_bytes() == (cached / "gguf.json").read_bytes()
    monkeypatch.setattr("tempfile.tempdir", str(path))
    with pytest.raises(StartupError, match=r"Cannot write to .* or to TMPDIR.*FOREBAY_CACHE_DIR"):
        locate(str(path), None)
