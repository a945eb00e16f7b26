"""The text of a sequence's output: detokenizing it, finding its stop strings, and keeping it while there is room.

Each token is detokenized once, when it arrives, and any number of readers then share its text. Room for the ids and
scores is set aside before a request starts. The size of the text cannot be known then, so the text is a cache: it is
charged as it grows, and is dropped when the account has no room for it or another request needs that room. Readers
then detokenize for themselves. So neither the engine nor another request ever waits for a reader's text.
"""

from array import array
from collections.abc import Sequence
from copy import copy
from typing import Literal, Protocol, Self

from forebay.inputs.tokenizer import Tokenizer
from forebay.memory.accounts import Account, Charge
from forebay.outputs.detokenizer import Detokenizer
from forebay.outputs.stops import StopStrings
from forebay.serving.request import CheckedRequest, Prompt

Finish = Literal["stop", "length", "time"]
Cutoff = Literal[Finish, "words"]
"""Why no more tokens will come, other than for a stop string. A stop word's tokens are all part of the text."""
MIN_TEXT_CHARGE = 4 << 10


class KeepsText(Protocol):
    def drop_text(self) -> None: ...


class TextAllowance:
    """The charges for the text that one request's sequences keep. It takes only room that no request waits for."""

    def __init__(self, account: Account, outputs: Sequence[KeepsText]) -> None:
        self._account = account
        self._outputs = outputs
        self._charges: list[Charge] = []
        self._reserved = 0
        self._used = 0

    def take(self, size: int) -> bool:
        """Count `size` more bytes, and return whether they are covered."""
        used = self._used + size
        needed = used * 9 // 8 - self._reserved  # Buffers grow by an eighth.
        if needed > 0:
            account = self._account
            step = max(needed, self._reserved // 4, MIN_TEXT_CHARGE)
            if account.waiting or account.used + step > account.largest:
                return False
            charge = account.try_reserve(step)
            if charge is None:
                return False
            self._charges.append(charge)
            self._reserved += step
        self._used = used
        return True

    def release(self) -> None:
        """Drop the text that has been kept, and give its room back."""
        if not self._charges:
            return
        for output in self._outputs:
            output.drop_text()
        while self._charges:
            self._charges.pop().release()
        self._reserved = 0
        self._used = 0


class TextDecoder:
    """Detokenizes one sequence and looks for its stop strings. A copy goes on independently."""

    def __init__(self, request: CheckedRequest, prompt: Prompt, tokenizer: Tokenizer) -> None:
        sampling = request.sampling
        markers = tuple(prompt.reply_format.tokens.values()) if prompt.reply_format else ()
        self.has_stops = bool(sampling.stop)
        self.stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        preceding = () if request.decoder_prompt else prompt.ids  # An encoder-decoder begins a new text.
        self._detokenizer = Detokenizer(tokenizer, preceding, sampling.skip_special_tokens, markers)
        self._tokenizer = tokenizer
        self._quirks = request.quirks
        self._tokens_past_minimum = -sampling.min_tokens
        self._length = 0

    def copy(self) -> Self:
        other = copy(self)
        other.stops = copy(self.stops)
        other._detokenizer = copy(self._detokenizer)
        return other

    def step(self, token: int | None, cutoff: Cutoff | None) -> tuple[str, int]:
        """Return the text that has become certain, and the token's offset in the whole text."""
        offset = self._length
        if token is not None and not (cutoff or self.has_stops):  # Most tokens take this shorter way.
            text = self._detokenizer.push(token)
            self._length += len(text)
            return text, offset
        text = ""
        if token is not None:
            self._tokens_past_minimum += 1
        if self._quirks.limits_first:
            may_stop = self._tokens_past_minimum >= 0 and not cutoff
        else:
            may_stop = self._tokens_past_minimum > 0
        if token is not None and (cutoff != "stop" or self._quirks.include_stop_token):
            if self._detokenizer.skips(token):
                text += self.stops.push_hidden(self._tokenizer.piece(token), may_stop)
            text += self._push(self._detokenizer.push(token), may_stop)
        if cutoff and self.stops.matched is None:
            text += self._push(self._detokenizer.flush(), may_stop)
            text += self.stops.flush()
        return text, offset

    def _push(self, text: str, may_stop: bool) -> str:
        self._length += len(text)
        return self.stops.push(text, may_stop)


class OutputText:
    """The text and offset of a sequence's events, kept compactly for as long as they can be charged."""

    INDEX_BYTES = 8

    def __init__(self, decoder: TextDecoder) -> None:
        self._decoder = decoder
        self.utf8 = bytearray()
        self.bounds = array("I", [0])
        self.offsets = array("I")
        self.checkpoint: TextDecoder | None = None
        """This is the decoder as it was when keeping stopped, so a reader that had caught up need not start again."""
        self.checkpoint_position = 0

    def add(self, token: int | None, cutoff: Cutoff | None, allowance: TextAllowance | None) -> str | None:
        """Take the next event's token, and return the stop string that it completes, if any."""
        if self.checkpoint is None:
            text, offset = self._decoder.step(token, cutoff)
            data = text.encode()
            self.utf8 += data
            self.bounds.append(len(self.utf8))
            self.offsets.append(offset)
            # The first event that cannot be charged is still kept. The sequence's charge in the queue covers it.
            if not (allowance and allowance.take(len(data) + self.INDEX_BYTES)):
                self._stop_keeping()
        elif self._decoder.has_stops:
            self._decoder.step(token, cutoff)
        return self._decoder.stops.matched

    def drop(self) -> None:
        """Free what has been kept, and keep no more."""
        if self.checkpoint is None:
            self._stop_keeping()
        del self.utf8[:], self.bounds[:], self.offsets[:]

    def _stop_keeping(self) -> None:
        self.checkpoint = self._decoder.copy()
        self.checkpoint_position = len(self.offsets)
