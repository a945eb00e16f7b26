"""The work that every engine is given. OpenVINO's environment imports this too, so it needs no other package."""

import random
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def random_ids(count: int) -> list[int]:
    """Ids spare us the differences between tokenizers, and random ones hit no prefix cache by accident."""
    return [random.randrange(1000, 30000) for _ in range(count)]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    """The length of a further prefix that all prompts have in common, and that the engine has never seen."""

    def prompts(self) -> list[list[int]]:
        prefix = random_ids(self.shared_tokens)
        return [prefix + random_ids(self.prompt_tokens) for _ in range(self.requests)]


WARM_UP = Workload(clients=2, requests=2, prompt_tokens=32, output_tokens=8)
WORKLOADS = {
    "single": Workload(clients=1, requests=2, prompt_tokens=64, output_tokens=128),
    "chat": Workload(clients=16, requests=16, prompt_tokens=256, output_tokens=128),
    "long": Workload(clients=4, requests=4, prompt_tokens=2048, output_tokens=32),
    "shared": Workload(clients=16, requests=16, prompt_tokens=64, output_tokens=64, shared_tokens=1024),
}
