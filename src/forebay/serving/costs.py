"""The most memory that a request's sequences can take in both processes, KV apart."""

from forebay.backends.scores import record_size
from forebay.serving.request import Sampling

SEQUENCE = 6 << 10
"""Its records, readers and the frames of its answer."""
PROMPT_TOKEN, OUTPUT_TOKEN = 24, 14
"""An id is 4 bytes in each process and on its way between them, and has a share of a page's key and number."""
SETTING = 256
"""An entry of logit_bias or stop_token_ids."""


def queued(lengths: list[int], sampling: Sampling) -> int:
    """For prompts of these lengths."""
    stops = [4 * len(stop) + 128 for stop in sampling.stop]
    each = SEQUENCE + SETTING * (len(sampling.logit_bias) + len(sampling.stop_token_ids))
    each += 12 * len(sampling.cache_salt) + 3 * (max(stops, default=0) + 8 * len(stops))
    return sum(stops) + sampling.n * (each * len(lengths) + PROMPT_TOKEN * sum(lengths))


def output(lengths: list[int], most_tokens: list[int], sampling: Sampling) -> int:
    scores = sum(most_tokens) * record_size(sampling.logprobs) + sum(lengths) * record_size(sampling.prompt_logprobs)
    return sampling.n * (OUTPUT_TOKEN * sum(most_tokens) + scores * 9 // 8)  # A bytearray grows by an eighth.
