"""A repository's files as Windows and editors save them, uploads, and a disk with no room."""

import json
import resource

import numpy as np
import pytest
import tritonclient.grpc

from forebay.pipelines.config import from_json, prepare
from forebay.pipelines.model_json import ModelJson, read_model_json
from forebay.runtime.errors import ForebayError, InvalidRequest
from tests.support.repository import PRELUDE, failure, ints, parameters

FLAGS = ["--model-control-mode", "explicit", "--load-model", "echo", "--allow-model-upload"]
SAVED = pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", ""), ("utf-16", "\n\n")])


def fill(folder):
    folder.python("echo")


def save_again(path, encoding, ending):
    path.write_text(path.read_text("utf-8").rstrip() + ending, encoding, newline="\r\n")


@SAVED
def test_a_model_from_windows_is_the_same_model(triton, encoding, ending):
    labelled = 'output { name: "Y" data_type: TYPE_INT32 dims: [3] label_filename: "labels.txt" } # Hi\n'
    triton.folder.python(encoding, config=labelled + parameters(town="Tromsø"), outputs="")
    triton.folder.write(f"{encoding}/labels.txt", "bée \n \ncat")
    for name in "config.pbtxt", "labels.txt":
        save_again(triton.folder.root / encoding / name, encoding, ending)
    save_again(triton.folder.root / encoding / "1/model.py", "utf-8-sig", ending)
    triton.http.load_model(encoding)
    assert triton.http.get_model_config(encoding)["parameters"]["town"]["string_value"] == "Tromsø"
    classes = triton.infer(encoding, ints(3, 2, 1), outputs=[tritonclient.grpc.InferRequestedOutput("Y", 3)])
    assert np.array_equal(classes, ["3:0:bée".encode(), b"2:1", b"1:2:cat"])


@SAVED
def test_model_json_from_windows_has_the_same_settings(tmp_path, encoding, ending):
    (path := tmp_path / "model.json").write_text(text := '{\n"model": "modèle"\n}', "utf-8")
    save_again(path, encoding, ending)
    assert read_model_json(path) == ModelJson("modèle")
    path.write_text(text, "cp1252")
    with pytest.raises(InvalidRequest, match=r"model\.json, line 2, is not UTF-8. Save"):
        read_model_json(path)


@pytest.mark.parametrize(
    ("file", "encoding", "cause"),
    [
        ("config.pbtxt", "cp1252", "config.pbtxt, line 4, is not UTF-8. Save"),
        ("1/model.py", "utf-16", "model.py is UTF-16"),
    ],
)
def test_what_cannot_be_read_is_named(triton, file, encoding, cause):
    triton.folder.python("odd", config="# é")
    save_again(triton.folder.root / "odd" / file, encoding, "")
    assert cause in failure(triton.http.load_model, "odd")[1]


def test_a_config_with_notepads_suffix_is_not_passed_over(triton):
    triton.folder.python("noted")
    (triton.folder.root / "noted/config.pbtxt").rename(triton.folder.root / "noted/config.pbtxt.txt")
    assert "config.pbtxt.txt. Rename" in failure(triton.http.load_model, "noted")[1]


def test_a_file_with_no_suffix_does_not_tell_the_backend(tmp_path):
    (tmp_path / "weights").touch()
    with pytest.raises(ForebayError, match="names no backend"):
        prepare(from_json(json.dumps({"default_model_filename": "weights"})), "bare", tmp_path, "auto")


def test_with_a_full_disk_an_upload_is_refused_and_a_model_that_prints_still_answers(triton):
    triton.folder.python("loud", "def execute(self, rs): return [print('a' * 9000) or self.answer(r) for r in rs]")
    main_process, config = (
        triton.server.main_process,
        json.dumps(triton.http.get_model_config("echo") | {"name": "sent"}),
    )
    files, limits = {"file:1/model.py": f"{PRELUDE}    pass".encode()}, main_process.rlimit(resource.RLIMIT_FSIZE)
    main_process.rlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # The log is longer, and a new worker inherits this.
    try:
        status, message = failure(triton.http.load_model, "sent", config=config, files=files)
        triton.http.load_model("loud")
        assert triton.infer("loud", ints(1)).tolist() == [1]
    finally:
        main_process.rlimit(resource.RLIMIT_FSIZE, limits)
    assert status == "503" and "TMPDIR" in message
    triton.http.load_model("sent", config=config, files=files)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_uploads_behind_their_flag(triton, protocol):
    client = getattr(triton, protocol)
    code = f"{PRELUDE}    def answer(self, request): return reply(Y=np.int32([8]))".encode()
    spec = {"data_type": "TYPE_INT32", "dims": [-1]}
    config = json.dumps({"backend": "python", "input": [spec | {"name": "X"}], "output": [spec | {"name": "Y"}]})
    client.load_model(protocol, config=config, files={"file:1/model.py": code})
    assert triton.infer(protocol, ints(0)).tolist() == [8]
    assert "not a file inside" in failure(client.load_model, protocol, config=config, files={"file:../x": b""})[1]
