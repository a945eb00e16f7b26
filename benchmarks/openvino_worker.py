"""One round of OpenVINO GenAI, run by `compare` in OpenVINO's own environment.

It takes the exported model's folder and the workloads as JSON, and prints a line of JSON for each workload.
The package has no server, so this peer is called in process and pays nothing for HTTP.
"""

import json
import resource
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.workloads import WARM_UP, Workload


def open_pipeline(folder: str) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # In gigabytes.
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    # Left alone it would compute in bfloat16 wherever the CPU can, while Forebay's sums are float32.
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def measure(pipeline: genai.ContinuousBatchingPipeline, workload: Workload) -> dict[str, float]:
    config = genai.GenerationConfig(max_new_tokens=workload.output_tokens, ignore_eos=True)
    prompts = [openvino.Tensor(np.array([ids], np.int64)) for ids in workload.prompts()]
    waves = [prompts[i : i + workload.clients] for i in range(0, workload.requests, workload.clients)]
    start = time.perf_counter()
    results = [result for wave in waves for result in pipeline.generate(wave, [config] * len(wave))]
    seconds = time.perf_counter() - start
    generated, asked = sum(len(r.m_generation_ids[0]) for r in results), workload.requests * workload.output_tokens
    if generated != asked:
        raise SystemExit(f"OpenVINO returned {generated} tokens, but was asked for {asked}.")
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"tokens_per_second": generated / seconds, "peak_mib": peak_kib / 1024}


def main() -> None:
    folder, workloads = sys.argv[1:]
    pipeline = open_pipeline(folder)
    measure(pipeline, WARM_UP)
    for name, fields in json.loads(workloads).items():
        print(json.dumps([name, measure(pipeline, Workload(**fields))]), flush=True)


if __name__ == "__main__":
    main()
