"""The kernel cache, and the other tile shapes, each of which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from forebay.backends.cpu.target import usable_isas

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


def test_a_full_disk_only_costs_time(tmp_path):
    """No file can grow, and that includes standard error."""
    script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n{PREPARE}"
    script = script.replace("basicConfig(", "basicConfig(stream=sys.stdout, ")
    with (tmp_path / "log").open("w") as log:
        environment = os.environ | {"FOREBAY_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, "-B", "-c", script], env=environment, stderr=log, text=True)
    assert "Set FOREBAY_CACHE_DIR" in output and not list(tmp_path.glob("cache/*/*"))


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tmp_path):
    assert "FOREBAY_CPU_ISA is 'mmx', but this CPU runs only" in prepare(tmp_path, FOREBAY_CPU_ISA="mmx").stderr


@pytest.mark.parametrize("isa", [isa for isa in usable_isas()[1:] if isa != "avx512-vnni"])
def test_the_kernels_pass_their_tests_with_lesser_instruction_sets(isa):
    """Each tries what is its own. Compiling every kernel for every one would take minutes.

    Where avx512-vnni is not the best, the best has all of its kernels.
    """
    bytes_only = "q8 or q4_by or q6_halves_by"
    chosen = f"linear and ({bytes_only}) and not embeddings"
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, "--ignore", __file__, "-p", "no:cacheprovider"]
    if isa == "avx2":
        command.append(Path(__file__).parents[1] / "backends" / "test_sampling.py")
        chosen += " or bfloat16 or activations or caps or adapters or norm or attention and (int16_by or capped"
        chosen += " or encoder) or sampling and cpu and not (warpers or 4200 or follow)"
    command += ["-k", chosen]
    result = subprocess.run(command, env=os.environ | {"FOREBAY_CPU_ISA": isa}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
