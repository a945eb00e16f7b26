"""Turns text into token ids, and ids into text or bytes. Nothing changes after loading, so threads may share it."""

import os
import re
import unicodedata
from array import array
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from forebay.inputs.tokenizer_files import load_tokenizer

# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes, in order, as U+0100 onward.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Only the library's batch calls release the GIL, and this variable is its only way to keep them from starting
        # a pool of threads that would compete with the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.backend, self.special_tokens = load_tokenizer(folder)
        self._decoder = self.backend.decoder
        self._byte_level = self._decoder is not None and self._decoder.decode(["Ã", "©"]) == "é"
        self._byte_fallback = self._decoder is not None and self._decoder.decode(["<0xC3>", "<0xA9>"]) == "é"
        self.drops_first_space = self._decoder is not None and self._decoder.decode(["▁a", "▁a"]) == "a a"
        """Whether a text's first token is spelt with a space that decoding leaves out, as SentencePiece's are."""

        vocabulary: dict[str, int] = self.backend.get_vocab()
        self.size = max(vocabulary.values(), default=-1) + 1
        self.eos_token_id = vocabulary.get(self.special_tokens.get("eos_token", ""))
        self.pad_token_id = vocabulary.get(self.special_tokens.get("pad_token", ""), self.eos_token_id)
        self.unk_token_id = vocabulary.get(self.special_tokens.get("unk_token", ""))
        bos = vocabulary.get(self.special_tokens.get("bos_token", ""))
        self.added_bos_id = bos if self.encode("a", True)[:1] == [bos] else None
        """The id of BOS, if `add_special_tokens` puts it first."""
        sample = self.backend.encode("a")
        own = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        self.added_around: tuple[list[int], list[int]] = (
            (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
        )
        """The tokens that `add_special_tokens` puts before a text, and those that it puts after."""
        added = self.backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # The most characters that one token stands for, not counting any that the tokenizer discards. A normalizer
        # may compose several characters into one, but never more than two for each byte of the result.
        self.longest_token = max(map(len, vocabulary), default=0) * (1 if self.backend.normalizer is None else 2)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Releases the GIL while it works."""
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def weigh(self, text: str) -> int:
        """Returns the text's size in bytes after normalization, which can make it eleven times as large."""
        if text.isascii():
            return len(text)
        size = len(text.encode())
        return size if self.backend.normalizer is None else max(size, len(unicodedata.normalize("NFKC", text).encode()))

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids, with special tokens added, and each token's byte offsets in the text's UTF-8."""
        [encoding] = self.backend.encode_batch([text])
        spans: list[tuple[int, int]] = encoding.offsets
        if not text.isascii():
            starts = array("q", accumulate((len(character.encode()) for character in text), initial=0))
            spans = [(starts[start], starts[end]) for start, end in spans]
        return encoding.ids, spans

    def piece(self, token: int) -> str:
        """Returns the token as the vocabulary spells it, or an empty string for an unknown id."""
        return (self.backend.id_to_token(token) if 0 <= token < self.size else None) or ""

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both, apart from the few special tokens in which a family's models differ."""
        ids = range(0, self.size, self.size // 1000 + 1)
        return sum(self.piece(token) == other.piece(token) for token in ids) >= 0.9 * len(ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Ids that the tokenizer lacks add nothing."""
        known = [token for token in ids if 0 <= token < self.size]
        text: str = self.backend.decode(known, skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text. They may be only part of a character."""
        piece = self.piece(token)
        if not piece:
            return b""
        if self._decoder is None:
            return f" {piece}".encode()
        if self._byte_level:
            try:
                return bytes([_BYTE_OF_LETTER[letter] for letter in piece])
            except KeyError:  # An added token may be spelt as plain text.
                return piece.encode()
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space that opens a text, so the piece must come second.
        text: str = self._decoder.decode(["a", piece])
        return text[1:].encode()
