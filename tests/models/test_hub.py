"""Finding a model or an adapter by its hub id, against a stand-in for the hub on loopback."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest

from forebay.backends.choice import open_model
from forebay.models.hub import locate_adapter
from forebay.models.registry import has_tower
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import save_encoder, save_pooling, save_random
from tests.support.gguf_files import write_gguf, write_parts
from tests.support.mmproj_files import write_mmproj, write_text_model
from tests.support.server import PATIENCE, environment, forebay, serving
from tests.support.towers import save_idefics

MODEL = "team/tiny"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}

# huggingface_hub reads its variables when it is imported, and keeps state. So one process imports it with the
# stand-in's variables, and forks for each piece of code. Its sleeps are recorded, and take no real time.
CLIENT = """
import json, os, resource, sys, tempfile, time, traceback
from huggingface_hub import constants, snapshot_download
from forebay.models import hub
from forebay.models.hub import StartupError, locate, locate_adapter

waits = []
real_time = time.monotonic
time.sleep = waits.append
time.monotonic = lambda: real_time() + sum(waits)
described = hub.described
hub.described = lambda file, mmproj: mmproj.path if mmproj else file

def run(code):
    try:
        path = eval(code)
        return {"path": str(path)}
    except StartupError as error:
        return {"error": str(error)}
    except Exception:
        return {"crash": traceback.format_exc()}

for line in sys.stdin:
    if os.fork() == 0:
        log = tempfile.TemporaryFile("w+")
        os.dup2(log.fileno(), 2)
        result = run(line)
        log.seek(0)
        print(json.dumps(result | {"waits": waits, "log": log.read()}), flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(1)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.asked.append(path)
        match path.removeprefix("/api/models").removeprefix(f"/{MODEL}").split("/")[1:]:
            case ["tree", _] if hub.stuck:
                hub.stuck = False
                self.rfile.read()  # This returns when the client gives up.
            case ["tree", _] if hub.listings and hub.listings.pop(0) == 429:
                self.answer(429, b"", {"RateLimit": '"api";r=0;t=41'})
            case ["resolve", *_] if hub.limited:
                hub.limited -= 1
                self.answer(429, b"", {"RateLimit": '"resolvers";r=0;t=41'})
            case ["tree", _] if hub.unlisted:
                self.answer(501, b"")
            case _ if hub.busy:
                hub.busy -= 1
                self.answer(503, b"")
            case _ if hub.down:
                self.answer(400, b"The hub is down.")
            case []:
                self.answer(200, {"id": MODEL, "sha": hub.index["main"]})
            case ["revision", revision] if revision in COMMITS:
                self.answer(200, {"id": MODEL, "sha": hub.index[revision]})
            case [_, revision, *_] if COMMITS.get(revision, revision) not in hub.files:
                self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            case ["tree", revision]:
                files = hub.files[COMMITS.get(revision, revision)].items()
                self.answer(200, [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files])
            case ["resolve", revision, *parts] if "/".join(parts) in hub.files[COMMITS.get(revision, revision)]:
                commit = COMMITS.get(revision, revision)
                data = hub.files[commit]["/".join(parts)]
                self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'})
            case _:
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMITS["main"]})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """The stand-in, with a client whose cache is in `home`."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache = home / "hub"
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": home,
            "HF_HUB_CACHE": self.cache,
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "HF_HUB_DISABLE_UPDATE_CHECK": 1,
            "NO_PROXY": "127.0.0.1",
        }
        self.client = subprocess.Popen(
            [sys.executable, "-c", CLIENT],
            env=environment(**self.variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def reset(self, files):
        shutil.rmtree(self.cache, ignore_errors=True)
        self.files = {COMMITS["main"]: files, COMMITS["v2"]: files | {"chat_template.jinja": b"second"}}
        self.index = dict(COMMITS)
        self.asked = []
        self.down = False
        self.stuck = False
        self.unlisted = False
        self.busy = 0  # So many of the next requests get a 503.
        self.limited = 0  # So many of the next requests for a file get a 429.
        self.listings = []  # These are the statuses of the next requests for a list of files.

    def evaluate(self, code):
        """Returns the `path` that the client found or its `error`, with its `waits` and its `log`."""
        print(code, file=self.client.stdin, flush=True)
        result = json.loads(self.client.stdout.readline())
        assert "crash" not in result, result["crash"]
        return SimpleNamespace(**result)

    def locate(self, name=MODEL, revision=None):
        return self.evaluate(f"locate({str(name)!r}, {revision!r})")

    def follow_remedy(self, message, cwd=None):
        program, *arguments = shlex.split(message.split("`")[1])
        command = [Path(sys.executable).with_name(program), *arguments]
        subprocess.run(command, env=environment(**self.variables), cwd=cwd, check=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def running_hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("home")) as hub, hub.client:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(running_hub, tiny):
    running_hub.reset({path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"unwanted"})
    return running_hub


def name_of(result):
    return Path(result.path).name


def files_of(result):
    return sorted(path.name for path in Path(result.path).iterdir())


def test_a_revision_downloads_with_no_bar_in_the_log_and_then_starts_without_the_hub(hub):
    with serving(MODEL, "--revision", "v2", **hub.variables) as server:
        assert f"Downloading {MODEL}" in server.log and "%|" not in server.log
    assert not any(path.endswith(".bin") for path in hub.asked)
    assert name_of(hub.locate()) == COMMITS["main"]
    hub.asked.clear()
    with serving(MODEL, "--revision", "v2", **hub.variables) as server:
        assert server.rendered() == "second"
    assert name_of(hub.locate()) == COMMITS["main"]
    assert name_of(hub.locate(revision=COMMITS["v2"])) == COMMITS["v2"]
    assert not hub.asked


@pytest.mark.parametrize("tokenizers", [["spiece.model"], ["tokenizer.json", "spiece.model"]])
def test_an_older_tokenizer_is_downloaded_only_if_there_is_no_other(hub, tiny, tokenizers):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": (tiny / "model.safetensors").read_bytes()}
    hub.reset(files | {name: name.encode() for name in tokenizers})
    assert files_of(hub.locate()) == [*files, tokenizers[0]]
    hub.asked.clear()
    assert name_of(hub.locate()) == COMMITS["main"] and not hub.asked


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_a_half_downloaded_model_is_finished_or_refused(hub, name):
    assert name not in files_of(hub.evaluate(f"snapshot_download({MODEL!r}, ignore_patterns={name!r})"))
    hub.down = True
    assert f"is cached without {name}" in hub.locate().error
    hub.down = False
    assert name_of(hub.locate()) == COMMITS["main"]
    assert len(list(hub.cache.glob(f"*/snapshots/*/{name}"))) == 1


def test_a_hub_that_hangs_over_its_list_of_files_is_asked_again(hub):
    hub.stuck = True
    shorten = "vars(constants).update(HF_HUB_ETAG_TIMEOUT=1, HF_HUB_DOWNLOAD_TIMEOUT=1)"
    assert name_of(hub.evaluate(f"{shorten} or locate({MODEL!r}, None)")) == COMMITS["main"]
    assert not hub.stuck


def test_retries_stay_out_of_the_log(hub):
    hub.busy = 3
    hub.down = True
    result = hub.locate()
    assert not hub.busy and result.waits
    assert result.log == "" and len(result.error.splitlines()) == 1


def test_a_download_that_stops_after_its_first_file_is_not_taken_for_the_model(hub):
    hub.unlisted = True
    assert "fetching it from the hub failed: Server error '501" in hub.locate().error


def test_a_full_disk_and_a_damaged_copy_each_name_a_remedy_that_works(hub):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))"
    message = hub.evaluate(f"{limit} or locate({MODEL!r}, None)").error
    assert message.endswith(f"Make room to write in {hub.cache}, or set HF_HOME.")
    assert name_of(hub.locate()) == COMMITS["main"]
    [config] = hub.cache.glob("*/snapshots/*/config.json")
    sound = config.read_bytes()
    config.write_bytes(sound[:50])
    status, _, errors = forebay("plan", MODEL, **hub.variables)
    assert status == 1 and len(errors.splitlines()) == 1
    hub.follow_remedy(errors)
    assert config.read_bytes() == sound


def test_a_mirror_whose_index_names_a_commit_that_it_lacks(hub):
    hub.index["main"] = "missing"
    assert name_of(hub.locate()) == COMMITS["main"]


def test_a_cache_that_transformers_filled_needs_no_hub(hub):
    """`from_pretrained` fetches each file through `cached_file`, which by itself needs no import of PyTorch."""
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    absent = ["added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "adapter_config.json"]
    code = f"""
from transformers.utils import cached_file
for name in {names + absent}:
    cached_file({MODEL!r}, name, _raise_exceptions_for_missing_entries=False)
"""
    command = [sys.executable, "-c", code]
    subprocess.run(command, env=environment(**hub.variables), check=True, timeout=PATIENCE)
    hub.asked.clear()
    assert name_of(hub.locate()) == COMMITS["main"] and not hub.asked


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub):
    del hub.files[COMMITS["main"]]["tokenizer.json"]
    hub.files[COMMITS["v2"]]["config.json"] = b'{"model_type": "mamba"}'
    for revision, cause in {"main": "no tokenizer.json", "v2": "mamba", "v3": "v3"}.items():
        assert cause in hub.locate(revision=revision).error
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_a_gguf_file_by_its_name_or_its_kind_and_then_without_the_hub(hub):
    def content(suffix):
        return Path(hub.locate(MODEL + suffix).path).read_bytes()

    hub.files[COMMITS["main"]] = {"tiny-F32.gguf": b"GGUF", "tiny-BF32.gguf": b"", "README.md": b""}
    assert "name one, as in team/tiny:Q4_K_M" in hub.locate().error
    assert "It has tiny-F32.gguf, tiny-BF32.gguf" in hub.locate(f"{MODEL}:Q9").error
    assert content(":f32") == b"GGUF"
    hub.down = True
    assert content(":F32") == content("/tiny-F32.gguf") == b"GGUF"


def test_a_gguf_file_from_the_hub_is_described(hub, tmp_path):
    data = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32")).read_bytes()
    hub.files[COMMITS["main"]] = {"tiny-F32.gguf": data}
    outlined = Path(hub.evaluate(f"locate('{MODEL}:F32', None, config_only=True)").path)
    assert not list(hub.cache.rglob("blobs/*"))
    folder = Path(hub.evaluate(f"setattr(hub, 'described', described) or locate('{MODEL}:F32', None)").path)
    assert Path(json.loads((folder / "gguf.json").read_text())["files"][0]).read_bytes() == data
    planned, loaded = (open_model(each, None, declared=True) for each in (outlined, folder))
    shutil.rmtree(outlined)
    assert planned.model == loaded.model and planned[1].format == loaded[1].format


def test_an_mmproj_comes_with_its_model_and_then_needs_no_hub(hub, tmp_path):
    model = save_idefics(tmp_path / "source")
    files = [write_text_model(tmp_path / "tiny-F32.gguf", model), write_mmproj(tmp_path / "mmproj-F32.gguf", model)]
    hub.files[COMMITS["main"]] = {file.name: file.read_bytes() for file in files}
    wanted = f"locate('{MODEL}/tiny-F32.gguf', None, mmproj='auto'"
    outlined = Path(hub.evaluate(f"{wanted}, config_only=True)").path)
    assert has_tower(outlined) and not list(hub.cache.rglob("blobs/*"))
    shutil.rmtree(outlined)
    assert name_of(hub.locate(f"{MODEL}/tiny-F32.gguf")) == "tiny-F32.gguf" and not list(hub.cache.rglob("mmproj*"))
    hub.down = True
    assert name_of(hub.evaluate(f"{wanted})")) == "tiny-F32.gguf"
    hub.down = False
    assert name_of(hub.evaluate(f"{wanted})")) == "mmproj-F32.gguf"
    hub.asked.clear()
    assert name_of(hub.evaluate(f"{wanted})")) == "mmproj-F32.gguf" and not hub.asked
    named = hub.evaluate(f"locate({str(files[0])!r}, None, mmproj='{MODEL}/mmproj-F32.gguf')")
    assert Path(named.path).is_relative_to(hub.cache)


def test_a_copy_that_lacks_its_image_settings_starts_without_the_hub_and_gets_them_later(hub, tmp_path):
    save_idefics(tmp_path)
    model = {name: (tmp_path / name).read_bytes() for name in ("config.json", "model.safetensors")}
    hub.files[COMMITS["main"]] |= model | {"preprocessor_config.json": b"{}"}
    settings = Path(hub.locate().path, "preprocessor_config.json")
    settings.resolve().unlink()
    settings.unlink()
    for hub.down in (True, False):
        assert name_of(hub.evaluate(f"locate({MODEL!r}, None, mmproj='auto')")) == COMMITS["main"]
        assert settings.exists() != hub.down


def test_a_gguf_file_that_was_fetched_by_name_is_found_by_its_kind_without_the_hub(hub):
    hub.files[COMMITS["main"]] = {"tiny-F32.gguf": b"GGUF"}
    path = hub.locate(f"{MODEL}/tiny-F32.gguf").path
    hub.down = True
    assert hub.locate(f"{MODEL}:F32").path == path


def test_a_gguf_file_of_one_revision_does_not_stand_in_for_another(hub):
    hub.files[COMMITS["main"]] = {"a-F32.gguf": b"GGUF"}
    hub.files[COMMITS["v2"]] = {"later-F32.gguf": b"GGUF"}
    path = hub.locate(f"{MODEL}/later-F32.gguf", "v2").path
    hub.down = True
    hub.asked.clear()
    assert hub.locate(f"{MODEL}:F32", "v2").path == hub.locate(f"{MODEL}:F32", COMMITS["v2"]).path == path
    assert not hub.asked
    assert "fetching it from the hub failed" in hub.locate(f"{MODEL}:F32").error
    hub.down = False
    assert name_of(hub.locate(f"{MODEL}:F32")) == "a-F32.gguf"


def test_a_tag_with_a_dash_and_the_plain_tag_that_it_ends_in(hub):
    hub.files[COMMITS["main"]] = dict.fromkeys(["m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], b"GGUF")
    assert name_of(hub.locate(f"{MODEL}/m-UD-Q4_K_M.gguf")) == "m-UD-Q4_K_M.gguf"
    assert name_of(hub.locate(f"{MODEL}:Q4_K_M")) == "m-Q4_K_M.gguf"
    assert name_of(hub.locate(f"{MODEL}:UD-Q4_K_XL")) == "m-UD-Q4_K_XL.gguf"
    hub.down = True
    assert name_of(hub.locate(f"{MODEL}:q4_k_xl")) == "m-UD-Q4_K_XL.gguf"


def test_all_parts_of_a_split_gguf_are_fetched_from_their_folder_and_then_found_without_the_hub(hub, tmp_path):
    parts = write_parts(tmp_path / "m-UD-Q2_K.gguf", save_random(tmp_path, dtype="float32"))
    files = {f"UD-Q2_K/{part.name}": part.read_bytes() for part in parts}
    others = ["mmproj-Q2_K.gguf", "mtp-m-Q2_K.gguf", "Q8_0/model.gguf"]
    hub.files[COMMITS["main"]] = files | dict.fromkeys(others, b"GGUF")
    assert f"It has UD-Q2_K/{parts[0].name}, Q8_0/model.gguf." in hub.locate(f"{MODEL}:Q9").error
    folder = Path(hub.evaluate(f"setattr(hub, 'described', described) or locate('{MODEL}:Q2_K', None)").path)
    fetched = json.loads((folder / "gguf.json").read_text())["files"]
    assert [Path(file).read_bytes() for file in fetched] == list(files.values())
    assert name_of(hub.locate(f"{MODEL}:Q8_0")) == "model.gguf"
    hub.down = True
    assert name_of(hub.locate(f"{MODEL}:UD-Q2_K")) == name_of(hub.locate(f"{MODEL}/{[*files][1]}")) == parts[0].name


def test_a_gguf_that_cannot_run_is_refused_before_it_is_downloaded(hub, tmp_path):
    model = save_random(tmp_path, dtype="float32")
    parts = write_parts(tmp_path / "m-F32.gguf", model)
    latent = write_gguf(tmp_path / "m-F16.gguf", model, metadata={"general.architecture": "deepseek2"})
    rare = write_parts(tmp_path / "m-F64.gguf", model, more={"rare.weight": np.zeros(4)})
    extra = write_gguf(tmp_path / "m-BF16.gguf", model, more={"extra.weight": np.zeros(4, np.float32)})
    hub.files[COMMITS["main"]] = {file.name: file.read_bytes() for file in (*parts[:-1], latent, *rare, extra)}
    assert "It holds extra.weight" in hub.locate(f"{MODEL}:BF16").error
    assert f"has no {parts[-1].name}" in hub.locate(f"{MODEL}:F32").error
    assert "latent attention" in hub.locate(f"{MODEL}:F16").error
    assert "rare.weight is stored as F64" in hub.locate(f"{MODEL}:F64").error
    assert not list(hub.cache.rglob("blobs/*"))


def test_a_rate_limit_on_the_listing_is_waited_for_and_named_if_it_lasts(hub):
    hub.listings = [429] * 99
    result = hub.locate()
    assert "429 Too Many Requests. Wait a few minutes, or set HF_TOKEN" in result.error and 1 <= len(result.waits) <= 5
    hub.listings = [200] + [429] * 99
    assert "fetching it from the hub failed" in hub.locate().error
    hub.listings = [429, 200, 429]
    result = hub.locate()
    assert "model.safetensors" in files_of(result) and result.waits == [42, 42]


def test_a_rate_limit_on_a_file_is_waited_for_and_named_if_it_lasts(hub):
    hub.limited = 99
    assert "429 Too Many Requests. Wait a few minutes, or set HF_TOKEN" in hub.locate().error
    hub.limited = 3
    result = hub.locate()
    assert "model.safetensors" in files_of(result) and 42 in result.waits and "Waiting 42" in result.log


def test_a_stale_index_beside_a_whole_file(hub):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    hub.files[COMMITS["main"]]["model.safetensors.index.json"] = json.dumps(index).encode()
    for hub.down in False, True:
        assert "model.safetensors" in files_of(hub.locate())


def test_shards_beside_a_whole_file_are_compared_with_it(hub):
    files = hub.files[COMMITS["main"]]
    shard = "model-00001-of-00001.safetensors"
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"lm_head.weight": shard}}).encode()
    files[shard] = files["model.safetensors"]
    assert shard in files_of(hub.locate())
    shutil.rmtree(hub.cache)
    files[shard] = files[shard][:-64] + bytes(64)
    for hub.down in False, True:
        assert "with different weights. Run `hf download" in hub.locate().error


def test_an_adapter_beside_the_weights_is_refused_with_a_remedy_that_works(hub, tmp_path):
    hub.files[COMMITS["main"]] |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
    message = hub.locate().error
    assert "both whole weights and an adapter" in message
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    hub.follow_remedy(message, cwd=tmp_path)
    assert "model.safetensors" in files_of(hub.locate(tmp_path / "DIR"))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_an_embedder_that_transformers_cached_keeps_its_modules(hub, tmp_path, family):
    save_encoder(tmp_path, family, tie_word_embeddings=True)
    save_pooling(tmp_path, "Dense", pooling_mode="lasttoken")
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text('{"out_features": 4}')
    (tmp_path / "2_Dense/model.safetensors").write_text("weights")
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    hub.files[COMMITS["main"]] |= files
    cached = hub.cache / "models--team--tiny"
    snapshot = cached / "snapshots" / COMMITS["main"]
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMITS["main"])
    for name in "config.json", "model.safetensors", "tokenizer.json":
        (snapshot / name).write_bytes(hub.files[COMMITS["main"]][name])
    hub.down = True
    assert "is cached without modules.json" in hub.locate().error
    hub.down = False
    assert "2_Dense" in files_of(hub.locate())
    assert (snapshot / "2_Dense/model.safetensors").exists()


def test_an_encoders_plan_has_its_pooling_files_and_no_weights(hub):
    small = {"config.json": b'{"model_type": "bert"}', "modules.json": b"[]", "sentence_bert_config.json": b"{}"}
    hub.files[COMMITS["main"]] |= small
    for hub.down in False, True:
        assert files_of(hub.evaluate(f"locate({MODEL!r}, None, config_only=True)")) == [*small, "tokenizer_config.json"]


def test_a_plan_has_the_quantizers_own_settings_file(hub):
    hub.files[COMMITS["main"]]["quantize_config.json"] = b'{"bits": 4}'
    for hub.down in False, True:
        fetched = files_of(hub.evaluate(f"locate({MODEL!r}, None, config_only=True)"))
        assert fetched == ["config.json", "quantize_config.json"]


def test_only_an_adapter_and_its_template_are_fetched_and_only_once(hub):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights", "chat_template.jinja": b"tuned"}
    hub.files[COMMITS["main"]] |= adapter
    del hub.files[COMMITS["main"]]["tokenizer_config.json"]
    for hub.down in False, True:
        assert files_of(hub.evaluate(f"locate_adapter({MODEL!r})")) == list(adapter)


def test_a_pickled_adapter_is_refused(hub):
    hub.files[COMMITS["main"]] |= {"adapter_config.json": b"{}", "adapter_model.bin": b"pickle"}
    assert "has no adapter_model.safetensors" in hub.evaluate(f"locate_adapter({MODEL!r})").error


def test_an_adapters_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate_adapter("~") == tmp_path.resolve()
    for name in "", "~/absent", __file__:
        with pytest.raises(StartupError, match="not a folder"):
            locate_adapter(name)
