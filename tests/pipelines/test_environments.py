"""What a Python model is given: its device, on a machine with four stand-in GPUs, and its own environment."""

import io
import json
import os
import sys
import tarfile
import venv
from pathlib import Path

import pytest

from tests.support.repository import Folder, failure, ints, parameters, serving_repository

STAND_IN = Path(__file__).parents[1] / "support/stand_in"
ARCHIVE = parameters(EXECUTION_ENV_PATH="$$TRITON_MODEL_DIRECTORY/env.tar.gz")
FOLDER = parameters(EXECUTION_ENV_PATH="$$TRITON_MODEL_DIRECTORY/env")
TELLS_DEVICE = """
def initialize(self, args):
    note([args["model_instance_kind"], args["model_instance_device_id"], os.environ.get("CUDA_VISIBLE_DEVICES")])
"""
TELLS_PACKAGES = """
def initialize(self, args):
    import importlib.util, own
    vars(os).pop("memfd_create", None)  # conda's Python lacks it.
    note([own.VALUE, os.environ.get("ACTIVATED"), bool(importlib.util.find_spec("pytest"))])
"""
ON_CPU = "instance_group { kind: KIND_CPU }"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository"))
    path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "FOREBAY_CACHE_DIR": folder.root / ".cache"}
    with serving_repository(folder, "--model-control-mode", "explicit", **variables) as triton:
        yield triton


def make_environment(root, value):
    venv.create(root, symlinks=True)
    (next(root.glob("lib/python*/site-packages")) / "own.py").write_text(f"VALUE = {value!r}")
    (root / "bin/activate").write_text("echo activating; export ACTIVATED=yes")


def pack(root, archive):
    with tarfile.open(archive, "w:gz") as file:
        file.add(root, ".")


def test_each_gpu_has_its_count_of_instances(triton):
    triton.folder.python("placed", TELLS_DEVICE, "instance_group { kind: KIND_GPU count: 2 gpus: [3, 1] }" + ON_CPU)
    triton.http.load_model("placed")
    told = sorted(entry[:2] for entry in triton.folder.notes("placed"))
    assert told == [["CPU", "0"], ["GPU", "1"], ["GPU", "1"], ["GPU", "3"], ["GPU", "3"]]
    triton.http.unload_model("placed")


def test_the_flag_moves_a_model_to_the_cpu(folder):
    folder.python("moved", TELLS_DEVICE, "instance_group { kind: KIND_GPU gpus: [0, 1] }")
    with serving_repository(folder, "--device", "cpu") as triton:
        assert folder.notes("moved") == [["CPU", "0", ""]]
        assert triton.infer("moved", ints(7)).tolist() == [7]


def test_an_archive_gives_its_own_packages_and_is_never_stale(triton, tmp_path):
    triton.folder.python("packed", TELLS_PACKAGES, ARCHIVE + ON_CPU)
    archive = triton.folder.root / "packed/env.tar.gz"
    for value in "ab":
        make_environment(tmp_path / value, value)
        pack(tmp_path / value, archive)
        os.utime(archive, (1, 1))
        triton.folder.write("packed/changed", value * ord(value))
        triton.http.load_model("packed")
    assert triton.folder.notes("packed") == [["a", "yes", False], ["b", "yes", False]]
    assert triton.infer("packed", ints(*range(20_000))).tolist() == list(range(20_000))


def test_a_folder_whose_interpreter_was_on_another_machine(triton):
    triton.folder.python("unpacked", TELLS_PACKAGES, FOLDER + ON_CPU)
    site_packages = "lib/python{}.{}/site-packages".format(*sys.version_info)
    triton.folder.write(f"unpacked/env/{site_packages}/own.py", "VALUE = 3")
    triton.http.load_model("unpacked")
    assert triton.folder.notes("unpacked")[0][0] == 3


@pytest.mark.parametrize(
    ("interpreter", "cause"),
    [
        ("echo '[[3, 10], [], {}]'", "has Python 3.10"),
        ("""echo '[[3, 99], ["msgspec"], {}]'""", "pip install msgspec"),
        ("echo wrong architecture >&2; exit 1", "wrong architecture"),
    ],
)
def test_an_interpreter_that_cannot_run_a_worker(triton, interpreter, cause):
    triton.folder.python("unfit", config=FOLDER)
    triton.folder.write("unfit/env/bin/python", f"#!/bin/sh\n{interpreter}")
    (triton.folder.root / "unfit/env/bin/python").chmod(0o755)
    assert cause in failure(triton.http.load_model, "unfit")[1]


def test_an_archive_writes_nothing_outside_its_folder(triton, tmp_path):
    triton.folder.python("escapes", config=ARCHIVE)
    with tarfile.open(triton.folder.root / "escapes/env.tar.gz", "w:gz") as file:
        link = tarfile.TarInfo("link")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path)
        file.addfile(link)
        for name in ("link/escaped", "../escaped", f"{tmp_path}/escaped"):
            file.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert "Cannot unpack env.tar.gz" in failure(triton.http.load_model, "escapes")[1]
    assert not [*tmp_path.iterdir(), *triton.folder.root.glob(".cache/environments/*/[ep]*")]


def test_a_load_call_cannot_choose_an_environment_elsewhere(triton, tmp_path):
    triton.folder.python("sent")
    for path in (str(tmp_path), "$$TRITON_MODEL_DIRECTORY/../packed/env.tar.gz"):
        config = json.dumps({"parameters": {"EXECUTION_ENV_PATH": {"string_value": path}}})
        assert "--allow-model-upload" in failure(triton.http.load_model, "sent", config=config)[1]
