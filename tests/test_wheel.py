import os
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

from tests.support.server import save_tiny, serving


def test_a_wheel_serves_from_outside_the_checkout_without_writing_to_itself(tmp_path, monkeypatch):
    site = tmp_path / "site"
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", site, Path(__file__).parents[1]]
    subprocess.run([sys.executable, "-m", *install], check=True)
    installed = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    save_tiny(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    where = [sys.executable, "-c", "import forebay; print(forebay.__file__)"]
    assert subprocess.check_output(where, env=os.environ | {"PYTHONPATH": str(site)}, text=True).startswith(str(site))

    with serving("model", PYTHONPATH=site) as server:
        assert server.chat(ignore_eos=True).usage.completion_tokens == 8
        libraries = [region.path for process in (server.front, server.engine) for region in process.memory_maps()]

    assert not [path for path in libraries if "/torch/" in path or "/numba/" in path]
    assert {path: path.stat().st_mtime_ns for path in site.rglob("*")} == installed
    base = [line for line in PathDistribution(next(site.glob("*.dist-info"))).requires if "extra ==" not in line]
    assert not [line for line in base if line.startswith(("torch", "transformers"))]
