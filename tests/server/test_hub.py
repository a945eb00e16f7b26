"""Finding a model by its hub id, against a stand-in for the hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.checkpoints import save_random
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
            case ["resolve", revision, name] if name in hub.files[COMMITS.get(revision, revision)]:
                commit = COMMITS.get(revision, revision)
                data = hub.files[commit][name]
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
