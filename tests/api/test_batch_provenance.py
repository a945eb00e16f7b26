"""A batch resumes over the answers of the same model only, wherever that model's files are now."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from forebay.api.batch.index import LineIndex
from forebay.api.batch.lines import Addons
from forebay.api.batch.output import OutputFile
from forebay.api.batch.provenance import Provenance
from forebay.config.options import Options
from forebay.runtime.errors import ForebayError, StartupError
from tests.support.batches import fill, line
from tests.support.checkpoints import SMOL, save_random
from tests.support.gguf_files import write_gguf
from tests.support.mmproj_files import write_mmproj, write_text_model
from tests.support.server import forebay
from tests.support.towers import SIGLIP, save_idefics
from tests.support.vision import image_url

FORMAT_1 = Path(__file__).with_name("batch_format_1")
"""An input, and the output that commit c971663 wrote for it."""
FILES = {
    "model/config.json": "{}",
    "model/generation_config.json": "{}",
    "model/tokenizer.json": "{}",
    "model/chat_template.jinja": "{{ messages }}",
    "model/model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "model/1.safetensors": "first",
    "model/2.safetensors": "second",
    "lora/adapter_config.json": "{}",
    "lora/adapter_model.safetensors": "lora",
    "prefixes/polite/decoder.pt": "rows",
}
LINES = [line("base"), line("adapted", model="tuned"), line("prefixed", prefix_id="polite")]


class Batch:
    """Stand-in files and a finished output. One more line is then left to run."""

    def __init__(self, folder):
        self.root = folder / "files"
        self.source = folder / "in.jsonl"
        self.target = folder / "out.jsonl"
        for name, text in FILES.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        self.source.write_bytes(b"\n".join(LINES))
        self.run()
        with self.target.open("ab") as file:
            file.write(b'{"id":"batch_r')  # A run that goes on would drop this torn line.
        self.source.write_bytes(b"\n".join([*LINES, line("new")]))

    def run(self, **options):
        adapters = {"lora_modules": (f"tuned={self.root / 'lora'}",), "prefix_store_path": str(self.root / "prefixes")}
        return fill(self.source, self.target, self.root / "model", **adapters | options)

    def check_refused(self, cause, **options):
        before = self.target.read_bytes()
        with pytest.raises(StartupError, match=cause):
            self.run(**options)
        assert self.target.read_bytes() == before


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cache"))
    return Batch(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model/2.safetensors", "Line 1 .* other weights than"),
        ("model/config.json", "another config"),
        ("model/generation_config.json", "generation config"),
        ("model/tokenizer.json", "tokenizer"),
        ("model/chat_template.jinja", "another chat template"),
        ("lora/adapter_model.safetensors", "Line 2 .* LoRA adapter"),
        ("lora/adapter_config.json", "Line 2 .* LoRA adapter"),
        ("prefixes/polite/decoder.pt", "Line 3 .* soft prompt"),
    ],
)
def test_a_changed_file_is_refused_until_it_is_restored(batch, name, cause):
    (batch.root / name).write_text(FILES[name] + " ")
    batch.check_refused(cause)
    (batch.root / name).write_text(FILES[name])
    assert batch.run() == ["new"]


def test_options_that_change_answers_are_refused_and_others_are_not(batch, tmp_path):
    for options in {"quantize": "int8"}, {"dtype": "float32"}, {"kv_cache_dtype": "int8"}, {"activations": "float32"}:
        batch.check_refused("other values of --dtype", **options)
    (tmp_path / "own.jinja").write_text("Other")
    batch.check_refused("another chat template", chat_template=tmp_path / "own.jinja")
    batch.check_refused("LoRA adapter", lora_modules=())
    adapters = f"tuned={batch.root / 'lora'}", "unused=nowhere"
    assert batch.run(threads=3, memory="1GiB", lora_modules=adapters) == ["new"]


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_another_context_resumes_unless_it_changes_the_rotary_frequencies(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_bytes(line("a"))
    scaling = {"rope_type": kind, "factor": 4.0, "rope_theta": 10000.0}
    model = tmp_path / "model"
    save_random(model, max_position_embeddings=64, rope_parameters=scaling)
    assert fill(source, target, model) == ["a"]
    assert fill(source, target, model, max_model_len=32) == []
    if kind == "dynamic":
        with pytest.raises(StartupError, match="--max-model-len"):
            fill(source, target, model, max_model_len=128)
    else:
        assert fill(source, target, model, max_model_len=128) == []


def test_the_same_files_elsewhere_resume_without_a_cache(batch, tmp_path):
    batch.root = shutil.copytree(batch.root, tmp_path / "moved", copy_function=shutil.copyfile)
    (batch.root / "model/README.md").write_text("Notes")
    shutil.rmtree(tmp_path / "cache")
    assert batch.run() == ["new"]


def test_a_gguf_file_counts_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_bytes(line("a"))
    file = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "model"))
    assert fill(source, target, file) == ["a"]
    file = file.rename(tmp_path / "moved.gguf")
    assert fill(source, target, file) == []
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(StartupError, match="other weights"):
        fill(source, target, file)


@pytest.mark.usefixtures("describing_in_process")
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_only_lines_with_images_depend_on_the_towers_own_files(tmp_path, kind):
    model = tmp_path / "model"
    saved = save_idefics(model, vision_config=SIGLIP | {"image_size": 12, "hidden_size": 96})
    if kind == "gguf":
        model = write_text_model(tmp_path / "model.gguf", saved)

    def set_mean(mean):
        if kind == "gguf":
            write_mmproj(tmp_path / "mmproj-F32.gguf", saved, metadata={"clip.vision.image_mean": [mean] * 3})
        else:
            (model / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean}))

    def run(name, **options):
        return fill(tmp_path / f"{name}.jsonl", tmp_path / f"{name}.out", model, **options)

    for name, part in {"text": {"type": "text", "text": '"type": "image"'}, "image": image_url(b"file")}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(line(name, messages=[{"role": "user", "content": [part]}]))
    set_mean(0.5)
    assert (run("text"), run("image")) == (["text"], ["image"])
    for mean, options in (0.25, {}), (0.5, {"language_model_only": True}):
        set_mean(mean)
        assert run("text", **options) == []
        with pytest.raises(StartupError, match="mmproj file or image processor"):
            run("image", **options)
    assert run("image") == []


def test_the_hashes_in_an_output_keep_their_meaning(batch):
    """If this fails, outputs that users have stored no longer resume."""
    adapted = json.loads(batch.target.read_bytes().splitlines()[1])
    assert adapted["id"].split("_", 4)[4] == "56dde56b8771_3eddbd2e56e3_07355d7f6dba_2925a7b52010_5ca46b3ac584"


def test_a_line_may_be_edited_to_use_another_adapter(batch):
    batch.source.write_bytes(b"\n".join([line("base", model="tuned"), line("adapted"), LINES[2]]))
    assert batch.run() == ["base", "adapted"]


def test_files_that_change_during_a_run_stop_it(batch):
    provenance = Provenance(str(batch.root / "model"), Options(lora_modules=(f"tuned={batch.root / 'lora'}",)))
    provenance.fingerprint(Addons("tuned"))
    (batch.root / "model/1.safetensors").write_text("retrained")
    with pytest.raises(ForebayError, match=r"1\.safetensors changed"):
        provenance.check_unchanged()
    (batch.root / "lora/adapter_model.safetensors").write_text("retrained")
    with pytest.raises(ForebayError, match=r"adapter_model\.safetensors changed"):
        provenance.fingerprint(Addons("tuned"))


def test_the_command_exits_1_even_with_nothing_left_to_run(batch):
    batch.source.write_bytes(b"\n".join(LINES))
    before = batch.target.read_bytes()
    (batch.root / "model/1.safetensors").write_text("retrained")
    status, _, errors = forebay("batch", batch.source, "-o", batch.target, "--model", batch.root / "model")
    assert status == 1 and "other weights" in errors and batch.target.read_bytes() == before


def test_format_1_resumes_under_its_model_name_only(tmp_path):
    target = tmp_path / "out.jsonl"
    kept = b"".join((FORMAT_1 / "out.jsonl").read_bytes().splitlines(keepends=True)[:2])
    target.write_bytes(kept)
    with pytest.raises(StartupError, match="another model"):
        fill(FORMAT_1 / "in.jsonl", target, "another")
    assert fill(FORMAT_1 / "in.jsonl", target, SMOL) == ["c"]
    assert target.read_bytes().startswith(kept)
    with ExitStack() as stack:
        index = LineIndex(FORMAT_1 / "in.jsonl", stack)
        assert OutputFile(target, index, Provenance(SMOL, Options()), stack).unverified == 2
        assert index.finished == 3
