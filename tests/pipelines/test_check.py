"""`forebay check`."""

import re

import pytest

from forebay.cli import app
from forebay.config.server_options import ProcessOptions
from forebay.runtime.errors import StartupError
from tests.pipelines.test_onnx import linear
from tests.support.repository import Folder, ports
from tests.support.server import forebay

UNSUPPORTED = 'model_repository_agents { agents { name: "checksum" } }'


def verdicts(output):
    """Return the lines under each model's name. A model that is ok has none."""
    return {name: problems for name, _, problems in re.findall(r"(?m)^(\S+): (ok|cannot load)\n((?:  .*\n)*)", output)}


def fill(folder):
    folder.python("good")
    folder.ensemble("works", "good X=X > Y=Y")
    folder.python("many", config=f'name: "other" {UNSUPPORTED} instance_group {{ count: -1 }}')
    folder.write("many/1/model.py", "import absent_one\nimport os\nfrom absent_two.part import it")
    tensors = ports("input", "X:INT32:3") + ports("output", "Y:FP32:5")
    linear(folder, "mismatched", f'backend: "onnxruntime" max_batch_size: 2 {tensors} {UNSUPPORTED}')
    folder.ensemble("tangled", "good X=X Z=X > Y=spare", "nowhere X=X > Y=Y", "many X=unmade > Y=Y")
    folder.ensemble("endless", "endless X=X > Y=Y")
    folder.python("huge", config="instance_group { count: 200 }")
    folder.python("raises", "def initialize(self, _): raise ValueError('no licence')")
    folder.python("versions", config="version_policy { specific { versions: [1, 2, 3] } }")
    (folder.root / "versions/2").mkdir()
    labelled = 'output { name: "Y" data_type: TYPE_INT32 dims: 1 label_filename: "labels.txt" }'
    folder.write("empty/config.pbtxt", f'backend: "python" {labelled}')
    folder.write("garbled/config.pbtxt", "{")


CONFIG_PROBLEMS = {
    "many": ["names the model 'other'", "model_repository_agents", "instance_group.count"],
    "mismatched": ["model_repository_agents"],
    "tangled": [
        *("no folder for its member 'nowhere'", "member 'many' cannot load", "has no input 'Z'"),
        *("'Y' is produced twice", "'spare' is never used", "produces the tensor 'unmade'"),
    ],
    "endless": ["contains itself"],
    "garbled": ["Cannot read config.pbtxt"],
}
FILE_PROBLEMS = {
    "many": ["No module named 'absent_one', 'absent_two'. Install"],
    "mismatched": ["input 'X' is TYPE_FP32", "output 'Y' is TYPE_FP32 [-1, 2]"],
    "huge": ["raise --memory"],
    "raises": ["no licence"],
    "versions": ["version 3, which has no folder", "Version 2 has no model.py"],
    "empty": ["It has no version", "labels.txt"],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    fill(folder := Folder(tmp_path_factory.mktemp("repository")))
    return folder.root


@pytest.fixture
def check_configs(monkeypatch, capsys):
    def check(*arguments):
        monkeypatch.setattr(ProcessOptions, "apply", lambda _: None)  # It would take over this process's log.
        with pytest.raises(SystemExit) as exited:
            app(["check", *map(str, arguments), "--configs-only", "--device", "cpu"])
        return exited.value.code, verdicts(capsys.readouterr().out)

    return check


def assert_reports(found, *tables):
    assert {name for name, problems in found.items() if problems} == set().union(*tables)
    for table in tables:
        for name, parts in table.items():
            assert all(part in found[name] for part in parts), found[name]


def test_every_problem_of_every_model_is_reported(root):
    status, output, _ = forebay("check", root, "--device", "cpu", "--memory", "1GiB")
    assert status == 1 and output.endswith("2 of 11 models load.\n")
    assert_reports(verdicts(output), CONFIG_PROBLEMS, FILE_PROBLEMS)


def test_configs_alone(root, check_configs, monkeypatch):
    monkeypatch.delattr("subprocess.Popen.__init__")  # No worker can start.
    status, found = check_configs(root)
    assert status == 1
    assert_reports(found, CONFIG_PROBLEMS)


def test_one_models_folder_is_checked_with_its_members(root, check_configs):
    assert check_configs(root / "works") == (0, {"good": "", "works": ""})


def test_an_ensemble_by_itself_passes_with_a_note(folder, check_configs):
    folder.ensemble("alone", "elsewhere X=X > Y=Y")
    status, found = check_configs(folder.root)
    assert status == 0 and "members were not checked" in found["alone"]
    assert forebay("check", folder.root, "--configs-only")[1].endswith("may still fail to load: 1.\n")


def test_several_repositories_together_or_in_a_tree(tmp_path, check_configs):
    Folder(tmp_path / "a").ensemble("outer", "inner X=X > Y=Y")
    Folder(tmp_path / "a").python("spare")
    Folder(tmp_path / "deep/b").python("inner", config="instance_group { kind: KIND_GPU gpus: [7] }")
    assert check_configs(tmp_path / "a", tmp_path / "deep/b") == (0, {"inner": "", "outer": "", "spare": ""})
    status, found = check_configs(tmp_path)
    assert (status, found["inner"]) == (1, "") and "no folder for its member" in found["outer"]


def test_a_folder_with_no_model_is_refused(tmp_path, check_configs):
    for path, cause in ((tmp_path, "There is no model"), (tmp_path / "absent", "is not a folder")):
        with pytest.raises(StartupError, match=cause):
            check_configs(path)
