"""Texts and token ids as an encoder's prompts."""

from collections.abc import Sequence

from forebay.engine.messages import Ids
from forebay.errors import InvalidRequest
from forebay.serving.prompts import Prompts
from forebay.serving.request import Prompt

FIELD = "input"


async def encoder_prompts(
    prompts: Prompts, inputs: list[str] | list[list[int]], add_special_tokens: bool, keep: int | None
) -> list[Prompt]:
    """With `keep`, each is cut to its first tokens, but a text keeps the special token that closes it."""
    rules, tokenizer = prompts.rules, prompts.tokenizer
    rules.check_task(embedding=True)
    if keep and keep > rules.max_model_len:
        raise InvalidRequest(
            f"truncate_prompt_tokens is {keep}, but the context is {rules.max_model_len}. Lower it, or give -1.",
            "truncate_prompt_tokens",
        )

    def cut(ids: Sequence[int], closed: bool) -> Prompt:
        if len(ids) > rules.max_model_len and not keep:
            raise InvalidRequest(
                f"This model's maximum context length is {rules.max_model_len} tokens. However, an input has "
                f"{len(ids)}. Shorten it, or set truncate_prompt_tokens to -1.",
                FIELD,
            )
        rules.check_ids(ids, FIELD)
        kept = Ids(ids[:keep])
        if closed and kept and ids[-1] in tokenizer.special_ids:
            kept[-1] = ids[-1]
        return Prompt(kept, FIELD)

    def encode(text: str) -> Prompt:
        text = text.lower() if rules.pooling and rules.pooling.lower_case else text
        return cut(tokenizer.encode(text.strip(), add_special_tokens), add_special_tokens)

    if texts := [each for each in inputs if isinstance(each, str)]:
        return await prompts.tokenize_each(texts, encode, FIELD)
    return [cut(ids, closed=False) for ids in inputs if not isinstance(ids, str)]
