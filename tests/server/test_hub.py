"""Finding a model by its hub id, against a stand-in for the hub on loopback."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.checkpoints import save_encoder, save_pooling, save_random
from tests.support.gguf_files import write_gguf
from tests.support.server import PATIENCE, environment, forebay, serving

MODEL = "team/tiny"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        match path.removeprefix("/api/models").removeprefix(f"/{MODEL}").split("/")[1:]:
            case ["tree", _] if hub.stuck:
                hub.stuck = False
                self.rfile.read()  # Until the client gives up.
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


@pytest.fixture
def hub(tiny, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"unwanted"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files = {COMMITS["main"]: files, COMMITS["v2"]: files | {"chat_template.jinja": b"second"}}
        hub.asked, hub.down, hub.cache, hub.index = [], False, tmp_path / "hub", dict(COMMITS)
        hub.stuck = hub.unlisted = hub.busy = False
        hub.limited = 0  # How many of the next requests for a file get a 429.
        hub.listings = []  # The statuses of the next requests for a list of files.
        hub.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": hub.cache,
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def python(hub, code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment(**hub.variables), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def locate(hub, revision=None):
    return python(hub, f"from forebay.models.hub import locate; print(locate({MODEL!r}, {revision!r}).name)")


def test_a_revision_downloads_with_progress_and_then_starts_without_the_hub(hub):
    with serving(MODEL, "--revision", "v2", **hub.variables) as server:
        assert f"Downloading {MODEL}" in server.log and "100%" in server.log
    assert not any(path.endswith(".bin") for path in hub.asked)
    assert locate(hub) == COMMITS["main"]
    hub.asked.clear()
    with serving(MODEL, "--revision", "v2", **hub.variables) as server:
        assert server.rendered() == "second"
    assert (locate(hub), locate(hub, COMMITS["v2"])) == tuple(COMMITS.values())
    assert not hub.asked


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_a_half_downloaded_model_is_finished_or_refused(hub, name):
    python(hub, f"import huggingface_hub; huggingface_hub.snapshot_download({MODEL!r}, ignore_patterns={name!r})")
    hub.down = True
    status, _, errors = forebay("chat", MODEL, **hub.variables)
    assert status == 1 and name in errors.splitlines()[-1] and "Traceback" not in errors
    hub.down = False
    assert locate(hub) == COMMITS["main"]
    assert len(list(hub.cache.glob(f"*/snapshots/*/{name}"))) == 1


def test_a_hub_that_hangs_over_its_list_of_files_is_asked_again(hub):
    hub.stuck = True
    hub.variables |= {"HF_HUB_ETAG_TIMEOUT": 1, "HF_HUB_DOWNLOAD_TIMEOUT": 1}
    assert locate(hub) == COMMITS["main"] and not hub.stuck


def test_retries_stay_out_of_the_log(hub):
    hub.busy, hub.down = 3, True
    status, _, errors = forebay("plan", MODEL, **hub.variables)
    assert status == 1 and not hub.busy and len(errors.splitlines()) == 1


def test_a_download_that_stops_after_its_first_file_is_not_taken_for_the_model(hub):
    hub.unlisted = True
    status, _, errors = forebay("chat", MODEL, **hub.variables)
    assert status == 1 and "fetching it from the hub failed: Server error '501" in errors.splitlines()[-1]


def test_a_full_disk_and_a_damaged_copy_each_name_a_remedy_that_works(hub):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))"
    attempt = f"from forebay.models.hub import *\ntry: locate({MODEL!r}, None)\nexcept StartupError as e: print(e)"
    assert python(hub, f"{limit}\n{attempt}").endswith(f"Make room to write in {hub.cache}, or set HF_HOME.")
    assert locate(hub) == COMMITS["main"]
    [config] = hub.cache.glob("*/snapshots/*/config.json")
    config.write_bytes((sound := config.read_bytes())[:50])
    status, _, errors = forebay("plan", MODEL, **hub.variables)
    assert status == 1 and len(errors.splitlines()) == 1
    program, *arguments = errors.split("`")[1].split()
    variables = environment(HF_HUB_DISABLE_UPDATE_CHECK=1, **hub.variables)
    subprocess.run([Path(sys.executable).with_name(program), *arguments], env=variables, check=True)
    assert config.read_bytes() == sound


def test_a_mirror_whose_index_names_a_commit_that_it_lacks(hub):
    hub.index["main"] = "missing"
    assert locate(hub) == COMMITS["main"]


def test_a_cache_that_transformers_filled_needs_no_hub(hub):
    loads = (f"transformers.{kind}.from_pretrained({MODEL!r})" for kind in ("AutoTokenizer", "AutoModelForCausalLM"))
    python(hub, f"import transformers; {'; '.join(loads)}")
    hub.asked.clear()
    assert locate(hub) == COMMITS["main"] and not hub.asked


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub):
    del hub.files[COMMITS["main"]]["tokenizer.json"]
    hub.files[COMMITS["v2"]]["config.json"] = b'{"model_type": "mamba"}'
    for revision, cause in {"main": "no tokenizer.json", "v2": "mamba", "v3": "v3"}.items():
        status, _, errors = forebay("chat", MODEL, "--revision", revision, **hub.variables)
        assert status == 1 and cause in errors.splitlines()[-1] and "Traceback" not in errors
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_a_gguf_file_by_its_name_or_its_kind_and_then_without_the_hub(hub, tmp_path):
    def found(name):
        code = (
            f"from forebay.models.hub import locate; print((locate({MODEL + name!r}, None) / 'gguf.json').read_text())"
        )
        return Path(json.loads(python(hub, code))["file"]).read_bytes()

    data = write_gguf(tmp_path / "model.gguf", save_random(tmp_path / "source", dtype="float32")).read_bytes()
    hub.files[COMMITS["main"]] = {"tiny-F32.gguf": data, "tiny-BF32.gguf": b"", "README.md": b""}
    assert "name one, as in team/tiny:Q4_K_M" in forebay("serve", MODEL, "--port", 0, **hub.variables)[2]
    assert "It has tiny-F32.gguf, tiny-BF32.gguf" in forebay("plan", f"{MODEL}:Q9", **hub.variables)[2]
    assert found(":f32") == data
    hub.down = True
    assert found(":F32") == found("/tiny-F32.gguf") == data


LOCATOR = """
import json, sys, time
from forebay.models import hub
waits = []
real_time = time.monotonic
time.sleep = waits.append
time.monotonic = lambda: real_time() + sum(waits)
hub.described = lambda file: file
for name in sys.stdin:
    waits.clear()
    try:
        found = hub.locate(name.strip(), None)
        found = sorted(path.name for path in found.iterdir()) if found.is_dir() else found.name
    except hub.StartupError as error:
        found = str(error)
    print(json.dumps([found, waits]), flush=True)
"""


@pytest.fixture
def outcome(hub):
    """Locates a model. It returns the files that were found or the error, and the waits, which take no real time."""

    def ask(name=MODEL):
        print(name, file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOCATOR], env=environment(**hub.variables), **pipes) as child:
        yield ask


def test_a_rate_limit_on_the_listing_is_waited_for_and_named_if_it_lasts(hub, outcome):
    hub.listings = [429] * 99
    message, waits = outcome()
    assert "429 Too Many Requests. Wait a few minutes, or set HF_TOKEN" in message and 1 <= len(waits) <= 5
    hub.listings = [200] + [429] * 99
    assert "fetching it from the hub failed" in outcome()[0]
    hub.listings = [429, 200, 429]
    found, waits = outcome()
    assert "model.safetensors" in found and waits == [42, 42]


def test_a_stale_index_beside_a_whole_file(hub, outcome):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    hub.files[COMMITS["main"]]["model.safetensors.index.json"] = json.dumps(index).encode()
    for hub.down in False, True:
        assert "model.safetensors" in outcome()[0]


def test_shards_beside_a_whole_file_are_compared_with_it(hub, outcome):
    files = hub.files[COMMITS["main"]]
    shard = "model-00001-of-00001.safetensors"
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"lm_head.weight": shard}}).encode()
    files[shard] = files["model.safetensors"]
    assert shard in outcome()[0]
    shutil.rmtree(hub.cache)
    files[shard] = files[shard][:-64] + bytes(64)
    for hub.down in False, True:
        assert "with different weights. Run `hf download" in outcome()[0]


def test_an_adapter_beside_the_weights_is_refused_with_a_remedy_that_works(hub, outcome, tmp_path):
    hub.files[COMMITS["main"]] |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
    message = outcome()[0]
    assert "both whole weights and an adapter" in message
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    program, *arguments = shlex.split(message.split("`")[1])
    variables = environment(HF_HUB_DISABLE_UPDATE_CHECK=1, **hub.variables)
    subprocess.run([Path(sys.executable).with_name(program), *arguments], env=variables, cwd=tmp_path, check=True)
    assert "model.safetensors" in outcome(tmp_path / "DIR")[0]


def test_a_rate_limit_on_a_file_is_waited_for_and_named_if_it_lasts(hub, outcome):
    hub.limited = 99
    assert "429 Too Many Requests. Wait a few minutes, or set HF_TOKEN" in outcome()[0]
    hub.limited = 3
    found, waits = outcome()
    assert "model.safetensors" in found and 42 in waits


def test_a_tag_with_a_dash_and_the_plain_tag_that_it_ends_in(hub, outcome):
    hub.files[COMMITS["main"]] = dict.fromkeys(["m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], b"GGUF")
    assert outcome(f"{MODEL}/m-UD-Q4_K_M.gguf")[0] == "m-UD-Q4_K_M.gguf"
    assert outcome(f"{MODEL}:Q4_K_M")[0] == "m-Q4_K_M.gguf"
    assert outcome(f"{MODEL}:UD-Q4_K_XL")[0] == "m-UD-Q4_K_XL.gguf"
    hub.down = True
    assert outcome(f"{MODEL}:q4_k_xl")[0] == "m-UD-Q4_K_XL.gguf"


@pytest.mark.parametrize(("family", "cause"), [("llama", "this decoder is an embedding model"), ("bert", "Dense")])
def test_an_embedder_that_transformers_cached_keeps_its_modules(hub, outcome, tmp_path, family, cause):
    folder = tmp_path / "source"
    save_encoder(folder, family, tie_word_embeddings=True)
    save_pooling(folder, "Dense", pooling_mode="lasttoken")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.files[COMMITS["main"]] |= files
    cached = hub.cache / "models--team--tiny"
    (snapshot := cached / "snapshots" / COMMITS["main"]).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMITS["main"])
    for name in "config.json", "model.safetensors", "tokenizer.json":
        (snapshot / name).write_bytes(hub.files[COMMITS["main"]][name])
    hub.down = True
    assert "is cached without modules.json" in outcome()[0]
    hub.down = False
    assert cause in outcome()[0]
