"""Applies the rules for tokens and lengths in a model's generation config, as transformers' `generate` does.

A `prompt_length` here is what transformers counts: a decoder's prompt, or an encoder-decoder's start token.
"""

from msgspec.structs import replace

from forebay.engine.messages import Generate
from forebay.models.config import GenerationConfig
from forebay.serving.sampling import MAX_NGRAM_SIZE, Sampling


def default_max_tokens(config: GenerationConfig, prompt_length: int, has_encoder: bool) -> int | None:
    """Return what `max_length` leaves for the output. In a decoder without beams it only restates the context."""
    if not (has_encoder or (config.num_beams or 1) > 1):
        return None
    return max(0, (config.max_length or 0) - prompt_length) or None


def with_config_rules(
    task: Generate,
    sampling: Sampling,
    config: GenerationConfig,
    prompt_length: int,
    eos_ids: tuple[int, ...],
    vocab: int,
) -> Generate:
    """The request's own settings win. A grammar leaves no room for these rules, which could contradict it."""
    if task.grammar:
        return task

    def known(token: int | None) -> int | None:
        return token if token is not None and 0 <= token < vocab else None

    if sampling.no_repeat_ngram_size is None:
        task = replace(task, no_repeat_ngram_size=min(max(config.no_repeat_ngram_size or 0, 0), MAX_NGRAM_SIZE))
    if prompt_length == 1:
        task = replace(task, forced_first=known(config.forced_bos_token_id))
    if sampling.ignore_eos:
        return task
    min_tokens = config.min_new_tokens or (config.min_length or 0) - prompt_length
    if min_tokens > 0 and not sampling.min_tokens:
        task = replace(task, delayed_ids=eos_ids, delayed_until=min_tokens)
    forced = config.forced_eos_token_id
    return replace(task, forced_last=known(min(forced, default=None) if isinstance(forced, list) else forced))
