"""vLLM's names and labels, holding the right numbers."""

from collections import Counter

PER_SEQUENCE = [
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode", "inference")),
    "request_prompt_tokens",
    "request_generation_tokens",
]


def totals(server):
    sums = Counter()
    for sample in server.samples():
        sums[sample.name.removeprefix("vllm:")] += sample.value
    return sums


def test_a_request_moves_each_metric_by_its_share(server):
    prompt = list(range(7000, 7040))
    server.complete(prompt)
    before = totals(server)
    server.complete(prompt, max_tokens=5)
    moved = totals(server) - before
    wanted = {f"{name}_count": 1 for name in PER_SEQUENCE} | {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "request_success_total": 1,
        "inter_token_latency_seconds_count": 4,
        "request_prompt_tokens_sum": 40,
        "request_generation_tokens_sum": 5,
    }
    assert {name: moved[name] for name in wanted} == wanted
    phases = [moved[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and abs(sum(phases) - moved["e2e_request_latency_seconds_sum"]) < 1e-6


def test_prompt_tokens_are_counted_as_the_client_counts_them(server):
    before = totals(server)
    usage = server.complete([list(range(100, 1600)), list(range(40))], n=3, max_tokens=2).usage
    assert (totals(server) - before)["prompt_tokens_total"] == usage.prompt_tokens == 1540


def test_labels_and_what_routers_read(server):
    samples = [
        sample for sample in server.samples() if not sample.name.startswith(("tgi_", "forebay:requests_refused"))
    ]
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {("team/fake", "0")}
    [info] = (sample for sample in samples if sample.name == "vllm:cache_config_info")
    assert info.value == 1
    assert f" {int(info.labels['block_size']) * int(info.labels['num_gpu_blocks']):,} tokens" in server.log
    assert server.metric("num_preemptions_total") == 0
