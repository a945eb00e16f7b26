"""Applies the rules for tokens and lengths in a model's generation config, as transformers' `generate` does.

A `prompt_length` here is what transformers counts: a decoder's prompt, or an encoder-decoder's start token.
"""

import logging
from collections.abc import Collection

from msgspec.structs import replace

from forebay.engine.messages import Generate
from forebay.models.config import GenerationConfig
from forebay.serving.sampling import MAX_BIAS, MAX_NGRAM_SIZE, Sampling
from forebay.serving.token_ids import first_unknown_id, known_ids

log = logging.getLogger(__name__)


def usable_config(config: GenerationConfig, vocab: int, eos_ids: Collection[int]) -> GenerationConfig:
    """Keep only the tokens, words and biases that can act, and warn of each setting that Forebay does not implement."""

    def known(word: list[int]) -> bool:
        return bool(word) and first_unknown_id(word, vocab) is None

    def if_known(token: int | None) -> int | None:
        return token if known_ids([token], vocab) else None

    biases = config.sequence_bias if isinstance(config.sequence_bias, list) else []
    unimplemented = {
        "sequence_bias for runs of several tokens": any(len(word) > 1 for word, _ in biases),
        "sequence_bias as a dictionary": bool(config.sequence_bias) and not biases,
        "encoder_repetition_penalty": config.encoder_repetition_penalty not in (None, 1),
        "guidance_scale": config.guidance_scale not in (None, 1),
    }
    for name, is_set in unimplemented.items():
        if is_set:
            log.warning(
                "The model's generation config sets %s, which Forebay does not implement. "
                "Answers can differ from those of transformers.",
                name,
            )
    only_eos = [[token] for token in eos_ids]  # transformers does not let a bad word ban EOS.
    return replace(
        config,
        bad_words_ids=[word for word in config.bad_words_ids or () if known(word) and word not in only_eos],
        sequence_bias=[(word, bias) for word, bias in biases if len(word) == 1 and known(word)],
        suppress_tokens=known_ids(config.suppress_tokens or (), vocab),
        begin_suppress_tokens=known_ids(config.begin_suppress_tokens or (), vocab),
        forced_bos_token_id=if_known(config.forced_bos_token_id),
        forced_eos_token_id=if_known(_forced_eos(config)),
    )


def configured_ids(config: GenerationConfig) -> int:
    """Return the number of ids in the suppressed tokens, bad words and biases that the config gives each sequence."""
    suppressed = len(config.suppress_tokens or ()) + len(config.begin_suppress_tokens or ())
    return suppressed + sum(map(len, config.bad_words_ids or ())) + len(config.sequence_bias or ())


def default_max_tokens(config: GenerationConfig, prompt_length: int, has_encoder: bool) -> int | None:
    """Return what `max_length` leaves for the output. In a decoder without beams it only restates the context."""
    if not (has_encoder or (config.num_beams or 1) > 1):
        return None
    return max(0, (config.max_length or 0) - prompt_length) or None


def with_config_rules(
    task: Generate, sampling: Sampling, config: GenerationConfig, prompt_length: int, eos_ids: tuple[int, ...]
) -> Generate:
    """Add the rules of a `usable_config`, except those that the request sets itself.

    A grammar leaves no room for these rules, which could contradict it.
    """
    if task.grammar:
        return task
    if sampling.no_repeat_ngram_size is None:
        task = replace(task, no_repeat_ngram_size=_ngram_size(config.no_repeat_ngram_size))
    task = replace(task, input_no_repeat_ngram_size=_ngram_size(config.encoder_no_repeat_ngram_size))
    if config.bad_words_ids and not task.bad_words:
        task = replace(task, bad_words=tuple(map(tuple, config.bad_words_ids)))
    if config.sequence_bias and isinstance(config.sequence_bias, list):
        biases = {token: min(max(bias, -MAX_BIAS), MAX_BIAS) for [token], bias in config.sequence_bias}
        task = replace(task, params=replace(task.params, logit_bias=biases | task.params.logit_bias))
    if prompt_length == 1:
        task = replace(task, forced_first=config.forced_bos_token_id)
    if sampling.ignore_eos:
        return task
    min_tokens = config.min_new_tokens or (config.min_length or 0) - prompt_length
    if min_tokens > 0 and not sampling.min_tokens:
        task = replace(task, delayed_ids=eos_ids, delayed_until=min(min_tokens, task.max_tokens))
    start, factor = config.exponential_decay_length_penalty or (0, 0)
    if factor > 0 and 0 <= start < task.max_tokens:
        task = replace(task, length_penalty=(int(start), factor))
    return replace(task, forced_last=_forced_eos(config))


def _forced_eos(config: GenerationConfig) -> int | None:
    forced = config.forced_eos_token_id
    return min(forced, default=None) if isinstance(forced, list) else forced


def _ngram_size(configured: int | None) -> int:
    return min(max(configured or 0, 0), MAX_NGRAM_SIZE)
