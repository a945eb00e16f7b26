"""A server with this folder on its PYTHONPATH finds a GPU of 2 GiB, which is really CPU tensors."""

import sys

HALF_FULL = 5
OTHER_KIND = 7
"""The GPUs with these indices differ from the rest."""

if {"forebay.engine", "forebay.engine.ranks"} & set(sys.orig_argv):
    from forebay.backends import choice
    from forebay.backends.torch import devices, sizes
    from forebay.memory.gpu import Card

    class StandIn(devices.Device):
        def __init__(self, index):
            super().__init__()
            self.card = Card(f"Stand-in {index}", 2 << 30, 1 << 30 if index == HALF_FULL else 2 << 30)
            self.arithmetic = "another kind" if index == OTHER_KIND else "the usual kind"

    devices.Cuda = StandIn
    choice.has_driver = lambda: True
    sizes.GPU_STEP_TOKENS = 256

if "--model-repository" in sys.orig_argv:
    from forebay.pipelines.config import instances

    instances.gpu_count = lambda: 4
