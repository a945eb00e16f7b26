"""A burst of JPEGs whose every answer is checked, and perf_analyzer."""

import io
import os
import re
import subprocess
import time
from dataclasses import dataclass
from functools import partial

import httpx
import numpy as np
from PIL import Image
from tritonclient.grpc import InferInput, InferResult

from benchmarks.peers import Peers
from benchmarks.pipelines.servers import Server

FULL = (1920, 1080)
SMALL = (272, 152)
"""The one decodes to 50 times the other."""


class Photo:
    """Soft blotches, with a corner of one known grey."""

    def __init__(self, shade: int, size: tuple[int, int] = FULL) -> None:
        colours = np.random.default_rng(shade).integers(256, size=(18, 32, 3)).astype(np.uint8)
        picture = Image.fromarray(colours).resize(size)
        file = io.BytesIO()
        picture.paste((shade, shade, shade), (0, 0, 32, 32))
        picture.save(file, "JPEG")
        self.shade = shade
        self.mib = file.tell() / 2**20
        self.inputs = [InferInput("JPEG", [1, 1], "BYTES").set_data_from_numpy(np.array([[file.getvalue()]], object))]


def photos(count: int, size: tuple[int, int] = FULL) -> list[Photo]:
    return [Photo(shade, size) for shade in range(10, 250, 24)] * (count // 10)


@dataclass(frozen=True)
class Burst:
    rate: float
    idle_mib: float
    peak_mib: float

    @property
    def growth(self) -> float:
        return self.peak_mib - self.idle_mib


def burst(server: Server, model: str, sent: list[Photo]) -> Burst:
    def check(photo: Photo, result: InferResult, error: Exception | None) -> None:
        faults.append(error or (abs(int(result.as_numpy("SHADE").item()) - photo.shade) > 3 and "a wrong answer"))
        ends.append(time.perf_counter())

    server.client.infer(model, sent[0].inputs)
    faults = []
    ends = []
    idle = peak = server.mib()
    began = time.perf_counter()
    for photo in sent:
        server.client.async_infer(model, photo.inputs, partial(check, photo))
    while len(ends) < len(sent):
        peak = max(peak, server.mib())
        time.sleep(0.1)
    if any(faults):
        raise SystemExit(f"A request to {model} got {next(filter(None, faults))}.")
    return Burst(len(sent) / (max(ends) - began), idle, peak)


def fill_queue(server: Server, sent: list[Photo]) -> tuple[int, float]:
    """The most requests that Forebay held at once, and its peak in MiB. They are then cancelled."""
    ended = []
    most = 0
    peak = 0.0
    settled = 0
    calls = [server.client.async_infer("flood", p.inputs, lambda result, error: ended.append(error)) for p in sent]
    while settled < len(sent):
        settled = len(ended)
        load = httpx.get(f"http://127.0.0.1:{server.ports['http']}/v2/models/flood/limits", trust_env=False).json()[
            "load"
        ]
        settled += (held := load["queued"] + load["in_flight"])
        most = max(most, held)
        peak = max(peak, server.mib())
    for call in calls:
        call.cancel()
    return most, peak


def batch_fullness(server: Server) -> float:
    [statistics] = server.client.get_inference_statistics("batch").model_stats
    return (statistics.inference_count - 1) / (statistics.execution_count - 1) / 16  # Without the warm-up.


def perf_analyzer(peers: Peers, server: Server, model: str, protocol: str, clients: int) -> float:
    """Requests a second, over three windows, however much they differ."""
    command = [peers.perf_analyzer, "-m", model, "-i", protocol, "-u", f"127.0.0.1:{server.ports[protocol]}"]
    command += ["--concurrency-range", str(clients), "--measurement-interval", "500", "--stability-percentage", "999"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(peers.perf_analyzer.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode or not (rate := re.search(r"throughput: ([\d.]+) infer/sec", done.stdout)):
        raise SystemExit(f"perf_analyzer failed:\n{done.stdout}{done.stderr}")
    return float(rate[1])
