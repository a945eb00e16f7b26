"""Forebay measured against its peers. Run each as `python -m benchmarks.NAME` from the repository's root, on Linux.

baseline   the four workloads against another checkout of Forebay
compare    throughput, latency, memory and start-up against OpenVINO GenAI, llama.cpp and its forks
families   mixtures of experts and a hybrid against llama.cpp
disk_cache a long prompt after a kill, from --kv-cache-dir
sizes      prefill and decode against llama.cpp at real sizes, with AVX2 alone, and at four bits
gpu        the GPU's tests, then the engine against the device's limits and transformers
quality    what quantizing and rounding cost
features   what constraints and adapters cost, and how schemas end
retrieval  embedding and reranking against sentence-transformers and ONNX Runtime
fairness   how long a small request takes beside a client that asks for everything
idle       what the scheduler and the protocol cost
kills      streams while the engine is killed again and again
mixed      what a long prompt does to everyone else
memory     the memory budget under hostile loads
pipelines  ensembles under a flood, and the cost of a request, against Triton
prepare    templating and tokenizing against transformers
replicas   the cost of the gateway, prefix routing, and a replica that is killed
soak       every protocol and kind of model for 20 minutes: no error, no hang and no growth
speculate  what speculative decoding gains and costs
streamer   what a slow streamer costs

`python -m benchmarks.publish NAME` runs one and writes its tables into docs/benchmarks.md.
"""
