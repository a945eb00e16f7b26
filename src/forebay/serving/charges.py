"""Estimates the most memory that a request can take in both processes, apart from its KV pages."""

from bisect import bisect_right

from forebay.backends.scores import record_size
from forebay.config.sizes import format_size
from forebay.inputs.images import Image, ImageProcessor, Layout
from forebay.memory.accounts import Account
from forebay.outputs.grammars import Grammar
from forebay.runtime.errors import TooLarge
from forebay.serving.request import Prompt
from forebay.serving.sampling import Sampling

SEQUENCE_BYTES = 6 << 10
"""A sequence's records, its readers and the frames of its answer take this much."""
POOLED_SEQUENCE_BYTES = SEQUENCE_BYTES // 2
POOLED_VALUE_BYTES = 2 * 4
"""A vector of float32 is held in both processes."""
# An id is 4 bytes in each process and on its way between them, and has a share of its page's key and number.
PROMPT_TOKEN_BYTES = 24
OUTPUT_TOKEN_BYTES = 14
SETTING_BYTES = 256
"""An entry of logit_bias or stop_token_ids takes this much, as does an id in a word or a draft."""
LOGIT_BYTES = 5 * 4
"""A float32 logit that is post-processed has up to five copies at once, in the two processes and between them."""
GRAMMAR_CHARACTER_BYTES = 16
"""A grammar's text is held as it was given, as one grammar, and as llguidance's definition, with escapes."""
OUTPUTS_PER_BEAM = 3
"""For each beam, the engine holds an output that goes on, the one that replaces it in a step, and a finished one."""
SPAN_BYTES = 1024
"""A view of an image takes this much for its records in the two processes, without its pixels."""
VIEW_COPIES = 5
"""A view's pixels are copied as they are encoded, framed and written to the engine's socket."""


def check_fits(account: Account, size: int, what: str) -> None:
    """Refuse a charge that the account could not give even if it were empty."""
    if size > account.largest:
        raise TooLarge(
            f"The request's {what} could take {format_size(size)}, and this server gives one request "
            f"{format_size(account.largest)}. Ask for fewer inputs, choices, tokens or logprobs at once, or raise "
            "--memory.",
            "n",
        )


def decoding_charge(processor: ImageProcessor, image: Image, layout: Layout) -> int:
    """Return the most memory that decoding an image and sending its views to the engine take.

    The file counts too, since a decoder's thread may hold it after its request has been cancelled.
    """
    sending = VIEW_COPIES * sum(view.nbytes for view in layout.views)
    return len(image.data) + max(processor.peak_bytes(image, layout), sending)


def queue_charge(
    prompts: list[Prompt],
    lengths: list[int],
    sampling: Sampling,
    beams: int,
    grammar: Grammar | None,
    sequence_bytes: int,
) -> int:
    """Return the size of the prompts and settings. The `lengths` include the soft prompt."""
    stops = [4 * len(stop) + 128 for stop in sampling.stop]
    settings = len(sampling.logit_bias) + len(sampling.stop_token_ids) + max(len(each.draft) for each in prompts)
    settings += sum(map(len, (*sampling.stop_words_ids, *sampling.bad_words_ids)))
    sequence_bytes += SETTING_BYTES * settings + 12 * len(sampling.cache_salt)
    sequence_bytes += SPAN_BYTES * max(len(each.spans) if each.images else 0 for each in prompts)
    sequence_bytes += 3 * (max(stops, default=0) + 8 * len(stops))

    shared = sum(stops)
    shared += sum(each.reply_format.size for each in prompts if each.reply_format)
    # Embeddings are held here, on their way, and in the engine.
    shared += 3 * sum(each.embeds.rows.nbytes for each in prompts if each.embeds)
    if grammar:
        shared += GRAMMAR_CHARACTER_BYTES * grammar.length
    return shared + (sampling.n + beams) * (sequence_bytes * len(prompts) + PROMPT_TOKEN_BYTES * sum(lengths))


def output_charge(lengths: list[int], max_tokens: list[int], sampling: Sampling, beams: int) -> int:
    """Return the size of the answers' ids and scores. Their text is charged as it comes, by `TextAllowance`."""
    tokens = (sampling.n + OUTPUTS_PER_BEAM * beams) * sum(max_tokens)
    prompt_copies = 3 * sampling.n if beams else sampling.n  # A search sends each choice all these scores at once.
    prompt_scores = prompt_copies * sum(lengths) * record_size(sampling.prompt_logprobs)
    scores = tokens * record_size(sampling.logprobs) + prompt_scores
    return OUTPUT_TOKEN_BYTES * tokens + scores * 9 // 8  # A bytearray grows by an eighth.


def fit_output(lengths: list[int], max_tokens: list[int], sampling: Sampling, beams: int, size: int) -> list[int]:
    """Lower each prompt's max_tokens to one ceiling, the highest at which the answers fit in `size` bytes.

    The ceiling is never below min_tokens or 1, so the result may still not fit.
    """

    def lowered(ceiling: int) -> list[int]:
        return [min(tokens, ceiling) for tokens in max_tokens]

    if output_charge(lengths, max_tokens, sampling, beams) <= size:
        return max_tokens
    ceilings = range(1, max(max_tokens) + 1)
    ceiling = bisect_right(
        ceilings, size, key=lambda ceiling: output_charge(lengths, lowered(ceiling), sampling, beams)
    )
    return lowered(max(ceiling, sampling.min_tokens, 1))
