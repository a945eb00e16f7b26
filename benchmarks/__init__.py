"""Forebay measured against its peers. Run each as `python -m benchmarks.NAME` from the repository's root, on Linux.

peers      installs OpenVINO GenAI, llama.cpp and Triton
compare    throughput, latency, memory and start-up against them
mixed      what a long prompt does to everyone else
memory     the memory budget under hostile loads
pipelines  ensembles under a flood, and the cost of a request, against Triton
prepare    templating and tokenizing against transformers
speculate  what guessing tokens gains and costs
streamer   what a slow streamer costs
"""
