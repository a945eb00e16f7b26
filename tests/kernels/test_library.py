"""The kernel cache, and the other tile shapes, each of which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from forebay.backends.cpu.target import ISAS, host

PREPARE = """
import logging, sys
from forebay.backends.cpu import library
logging.basicConfig(level=logging.INFO)
library.prepare(["angles"])
assert library.linked["angles"].address and "numba" not in sys.modules
"""


def prepare(cache, **more):
    environment = os.environ | {"FOREBAY_CACHE_DIR": str(cache), **more}
    return subprocess.run([sys.executable, "-c", PREPARE], env=environment, capture_output=True, text=True)


def compiles(cache):
    result = prepare(cache)
    assert result.returncode == 0, result.stderr
    return "Compiling" in result.stderr


def test_kernels_are_compiled_once_and_again_if_the_cache_is_damaged(tmp_path):
    assert compiles(tmp_path)
    assert not compiles(tmp_path)
    [file] = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes()[:-200] + bytes(200))
    assert compiles(tmp_path)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    result = prepare(tmp_path / "file" / "cache")
    assert result.returncode == 0
    assert "Set FOREBAY_CACHE_DIR" in result.stderr


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tmp_path):
    assert "FOREBAY_CPU_ISA is 'mmx', but this CPU runs only" in prepare(tmp_path, FOREBAY_CPU_ISA="mmx").stderr


@pytest.mark.skipif(host().panel != ISAS["avx512"].panel, reason="the other tests already run on this CPU's least tile")
def test_the_kernels_pass_their_tests_with_avx2_tiles():
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, "--ignore", __file__, "-p", "no:cacheprovider"]
    result = subprocess.run(command, env=os.environ | {"FOREBAY_CPU_ISA": "avx2"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
