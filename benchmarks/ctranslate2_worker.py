"""CTranslate2 behind a dynamic batcher, run by `encoder_decoder.py` in CTranslate2's own environment.

Each line of input is a list of requests as JSON, and gets a line with the seconds that they took and the tokens that
they generated. The package has no server, so this peer is called in process and pays nothing for HTTP.
"""

import argparse
import json
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ctranslate2

Request = dict[str, Any]
"""Its `arrival` in seconds, its `prompt` as ids, and its number of `output_tokens`."""


def translate(translator: ctranslate2.Translator, vocabulary: list[str], batch: list[Request]) -> int:
    """Returns the number of tokens generated. Each request leaves the batch as soon as it has its own."""
    longest = max(request["output_tokens"] for request in batch)
    results = translator.translate_batch(
        [[vocabulary[id] for id in request["prompt"]] for request in batch],
        beam_size=1,
        max_input_length=0,
        min_decoding_length=longest,
        max_decoding_length=longest,
        callback=lambda token: token.step + 1 >= batch[token.batch_id]["output_tokens"],
    )
    return sum(len(result.hypotheses[0]) for result in results)


def measure(
    translator: ctranslate2.Translator, vocabulary: list[str], requests: list[Request], gathers: bool
) -> dict[str, float]:
    """A free replica takes all the requests that have arrived. With `gathers`, it waits for its share of the rest."""
    replicas = translator.num_translators
    waiting = deque(requests)
    turn = threading.Lock()

    def serve(_: int) -> int:
        generated = 0
        while True:
            with turn:
                count = min(len(waiting), -(-len(requests) // replicas) if gathers else 1)
                batch = [waiting.popleft() for _ in range(count)]
                if not batch:
                    return generated
                time.sleep(max(0, start + batch[-1]["arrival"] - time.perf_counter()))
                while waiting and not gathers and start + waiting[0]["arrival"] <= time.perf_counter():
                    batch.append(waiting.popleft())
            generated += translate(translator, vocabulary, batch)

    start = time.perf_counter()
    with ThreadPoolExecutor(replicas) as threads:
        generated = sum(threads.map(serve, range(replicas)))
    return {"seconds": time.perf_counter() - start, "output_tokens": generated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--compute-type", required=True)
    parser.add_argument("--cores", type=int, required=True)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--gathers", action="store_true")
    arguments = parser.parse_args()
    translator = ctranslate2.Translator(
        str(arguments.model),
        compute_type=arguments.compute_type,
        inter_threads=arguments.replicas,
        intra_threads=arguments.cores // arguments.replicas,
    )
    vocabulary = json.loads((arguments.model / "shared_vocabulary.json").read_text("utf-8"))
    for line in sys.stdin:
        print(json.dumps(measure(translator, vocabulary, json.loads(line), arguments.gathers)), flush=True)


if __name__ == "__main__":
    main()
