"""A burst of large photos beside a text stream, in a small budget. The exit status is 1 if a target is missed.

Every photo is sent at the same moment, on a connection of its own, and a refused one is not sent again. The files have
the same pixels but different comments. The server knows an image by its file's hash, so no cache saves it any work.
"""

import argparse
import base64
import io
import json
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from itertools import pairwise

import numpy as np
from PIL import Image

from benchmarks import report, servers
from benchmarks.memory.watch import Watch
from benchmarks.report import Target
from forebay.bench import local
from forebay.config.sizes import parse_size

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TIMEOUT_SECONDS = 1200
STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True}
_ORIENTATION_TAG = 0x0112
_FILE = "FILE"


def make_photo(width: int, height: int) -> bytes:
    """Returns a JPEG like a phone's in portrait: turned by its EXIF tag, and with grain that makes it as large."""
    chance = np.random.default_rng(0)
    shapes = Image.fromarray(chance.integers(24, 232, (9, 12, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    grain = chance.integers(0, 16, (height, width, 1), np.uint8)
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = 6
    file = io.BytesIO()
    Image.fromarray(np.asarray(shapes) + grain).save(file, "JPEG", quality=92, exif=exif)
    return file.getvalue()


class Photos:
    """Posts numbered copies of one photo. They share most of their base64, so the sender needs little memory."""

    def __init__(self, address: str, photo: bytes, clients: int) -> None:
        self._address = address
        self._clients = clients
        self._start = photo[:2]
        self._rest = base64.b64encode(photo[2:])
        image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{_FILE}"}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "Describe this picture."}]}]
        self._before, self._after = json.dumps({"messages": messages, "max_tokens": 8}).encode().split(_FILE.encode())

    def post(self, number: int) -> str:
        comment = struct.pack(">2sH6s", b"\xff\xfe", 8, b"%06d" % number)  # With the start, that is whole base64.
        body = [self._before, base64.b64encode(self._start + comment), self._rest, self._after]
        headers = {"content-length": sum(map(len, body)), "authorization": f"Bearer photos-{number % self._clients}"}
        try:
            with closing(HTTPConnection(self._address, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request("POST", "/v1/chat/completions", body, headers)
                response = connection.getresponse()
                answer = json.load(response)
            if response.status == 429 and answer["error"]["message"]:
                return "refused"
            if response.status == 200 and answer["usage"]["completion_tokens"]:
                return "answered"
            report.progress(f"Photo {number}: {response.status} {answer}")
        except (OSError, HTTPException, ValueError, KeyError) as error:
            report.progress(f"Photo {number}: {error!r}")
        return "failed"


def token_times(address: str, flowing: threading.Event, done: threading.Event) -> list[float]:
    """Streams text until `done`. A stream that ends is begun again, and its first token's wait counts as a pause."""
    times = []
    body = json.dumps(STREAM | {"return_token_ids": True})
    try:
        while not done.is_set():
            with closing(HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request("POST", "/v1/completions", body, {"authorization": "Bearer text"})
                response = connection.getresponse()
                if response.status != 200:
                    raise RuntimeError(f"The text stream was refused: {response.read()!r}")
                for line in response:
                    if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["token_ids"]:
                        times.append(time.monotonic())
                        flowing.set()
                        if done.is_set():
                            break
    finally:
        flowing.set()
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--memory", default="2GiB")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--size", type=int, nargs=2, default=(4032, 3024), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--clients", type=int, default=4, help="how many clients the photos come from")
    parser.add_argument("--flag", action="append", default=[], help="a further flag for the server")
    arguments = parser.parse_args()
    width, height = arguments.size
    photo = make_photo(width, height)
    photos = f"{arguments.photos} of {width} x {height} pixels and {len(photo) / 1e6:.1f} MB"
    report.print_setting({"Model": arguments.model, "Budget": arguments.memory, "Photos": photos})
    flags = [servers.ON_CPU, "--speculate=off", f"--memory={arguments.memory}", *arguments.flag]
    flowing = threading.Event()
    done = threading.Event()
    with closing(Watch()) as watch, local.serve([*watch.wrapper, *servers.FOREBAY, arguments.model, *flags]) as server:
        address = server.endpoint.url.removeprefix("http://")
        with ThreadPoolExecutor(arguments.photos + 1) as threads:
            stream = threads.submit(token_times, address, flowing, done)
            try:
                flowing.wait()
                began = time.monotonic()
                sender = Photos(address, photo, arguments.clients)
                outcomes = Counter(threads.map(sender.post, range(arguments.photos)))
                seconds = time.monotonic() - began
            finally:
                done.set()
        pauses = [later - earlier for earlier, later in pairwise(stream.result())]
        log = server.log.read_text()
        peak = watch.take().peak

    none = Target("≤", 0)
    return report.print_figures(
        [
            ("Peak memory of the process tree, over the budget", peak / parse_size(arguments.memory), Target("≤", 1)),
            ("Longest pause of the text stream (s)", max(pauses), Target("≤", 0.5)),
            ("Median pause of the text stream (s)", float(np.median(pauses)), None),
            ("Photos answered", outcomes["answered"], Target("≥", 1)),
            ("Photos refused with 429 and a message", outcomes["refused"], None),
            ("Photos that failed otherwise", outcomes["failed"], none),
            ("Tracebacks in the server's log", log.count("Traceback"), none),
            ("Time until the last answer (s)", seconds, None),
        ]
    )


if __name__ == "__main__":
    raise SystemExit(main())
