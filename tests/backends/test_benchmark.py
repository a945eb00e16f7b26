"""GPUs are too scarce to find out on one that their benchmark no longer runs."""

import subprocess
import sys
from pathlib import Path

ONCE = """
from benchmarks.gpu import __main__ as program, ours
from forebay.backends.torch import loader
program.ROUNDS, loader.ROOFLINE_SECONDS, ours.usable_cores = 1, 0, lambda: 1
raise SystemExit(program.main())
"""


def test_a_rehearsal_gives_every_figure():
    command = [sys.executable, "-c", ONCE, "--rehearse"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "continuous batching, tokens/s" in done.stdout and "nan" not in done.stdout
