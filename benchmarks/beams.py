"""What beam search costs: the time for four beams, over the time for four sampled choices of the same length.

Prompts are included, and each run has its own cache salt. The exit status is 1 if a target is missed.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import report
from benchmarks.paired import time_ratio
from benchmarks.report import Target
from benchmarks.texts import QUESTIONS
from benchmarks.workloads import MODEL
from forebay import LLM, Sampling

WIDTH = 4
MAX_RATIO = 1.3
MODELS = {"decoder": MODEL, "encoder-decoder": "google/flan-t5-base"}


@dataclass(frozen=True)
class Case:
    title: str
    requests: int
    no_repeat_ngram_size: int = 0
    """Only the beams have this. It makes every row of logits take the slower way through the sampler."""


CASES = [Case("one request", 1), Case("one request, no repeated 3-grams", 1, 3), Case("four requests at once", 4)]


def run(llm: LLM, case: Case, sampling: Sampling, pair: int) -> None:
    prompts = [QUESTIONS[(pair + index) % len(QUESTIONS)] for index in range(case.requests)]
    salted = replace(sampling, seed=pair, cache_salt=f"{case.title} {sampling.beam_width} {pair}")
    llm.generate(prompts, salted, progress=False)


def measure(model: str, tokens: int) -> list[list[str]]:
    """Speculation is off, so that both sides compute the same number of rows."""
    sampled = Sampling(n=WIDTH, max_tokens=tokens, ignore_eos=True, temperature=1, beam_width=1)
    rows = []
    with LLM(model, memory="4GiB", device="cpu", speculate="off") as llm:
        run(llm, Case("warming up", 1), sampled, 0)
        for case in CASES:
            searched = replace(sampled, beam_width=WIDTH, no_repeat_ngram_size=case.no_repeat_ngram_size)
            title = f"{model.rpartition('/')[2]}, {case.title}"
            ratio = time_ratio(title, partial(run, llm, case, searched), partial(run, llm, case, sampled))
            rows.append([title, *ratio.cells(Target("≤", MAX_RATIO))])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", action="append", choices=MODELS, help="the default is both")
    parser.add_argument("--tokens", type=int, default=64, help="the length of each output")
    arguments = parser.parse_args()
    rows = [row for kind in arguments.kind or MODELS for row in measure(MODELS[kind], arguments.tokens)]
    report.print_table(["Case", "Time of beams over sampling (95% interval)", "Target", "Result"], rows)
    return 0 if all(row[-1].startswith("met") for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
