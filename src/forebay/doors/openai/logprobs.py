"""Scores in the three shapes that clients read: completions', chats', and vLLM's prompt_logprobs."""

from typing import Any

from forebay.backends.protocol import Score
from forebay.serving.generation import Token
from forebay.text.detokenizer import Detokenizer
from forebay.text.tokenizer import Tokenizer


def label(tokenizer: Tokenizer, token: int) -> str:
    """Parts of a character are spelt as OpenAI spells them, so that different tokens keep different labels."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def echoed_tokens(tokenizer: Tokenizer, ids: list[int], scores: list[Score], text: str) -> list[Token]:
    """The prompt's tokens, with offsets counted back from the end of `text`, where the output begins."""
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=False)
    lengths = [len(detokenizer.push(token)) for token in ids]
    offset, tokens = -sum(lengths) - len(detokenizer.flush()), []
    for token, length, score in zip(ids, lengths, [None, *scores], strict=True):
        tokens.append(Token(token, max(offset, -len(text)), score))  # An added BOS lies before the text.
        offset += length
    return tokens


def for_completion(tokenizer: Tokenizer, tokens: list[Token], top: int, origin: int) -> dict[str, Any]:
    def likeliest(token: int, score: Score) -> dict[str, float]:
        labelled: dict[str, float] = {}
        for other, logprob in (*score.top[:top], (token, score.logprob)):
            labelled.setdefault(label(tokenizer, other), logprob)
        return labelled

    return {
        "tokens": [label(tokenizer, token.id) for token in tokens],
        "token_logprobs": [token.score and token.score.logprob for token in tokens],
        "top_logprobs": [token.score and likeliest(token.id, token.score) for token in tokens],
        "text_offset": [origin + token.offset for token in tokens],
    }


def for_chat(tokenizer: Tokenizer, tokens: list[Token]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": label(tokenizer, token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    content = [
        entry(token.id, token.score.logprob) | {"top_logprobs": [entry(*other) for other in token.score.top]}
        for token in tokens
        if token.score
    ]
    return {"content": content}


def for_prompt(tokenizer: Tokenizer, ids: list[int], scores: list[Score], top: int) -> list[dict[int, Any] | None]:
    def position(token: int, score: Score) -> dict[int, Any]:
        ranked = {other: (logprob, rank) for rank, (other, logprob) in enumerate(score.top[:top], 1)}
        return {
            other: {"logprob": logprob, "rank": rank, "decoded_token": label(tokenizer, other)}
            for other, (logprob, rank) in ({token: (score.logprob, score.rank)} | ranked).items()
        }

    return [None, *(position(token, score) for token, score in zip(ids[1:], scores, strict=True))]
