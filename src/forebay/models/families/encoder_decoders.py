"""What T5 and BART have in common. This file declares no family of its own."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from forebay.models.config import unsupported
from forebay.models.families import Family
from forebay.models.layers import Attention, KvSource, Linear, Weight
from forebay.models.weights.checkpoint import HEAD
from forebay.models.weights.token_tables import TokenTables

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class EncoderDecoderConfig(msgspec.Struct):
    is_encoder_decoder: Literal[True] = True
    tie_word_embeddings: bool = True
    decoder_start_token_id: TokenId | None = None
    bos_token_id: TokenId | None = None
    token_tables: TokenTables = TokenTables()
    """The registry fills this in from the checkpoint."""

    @property
    def head_tensor(self) -> str:
        """A stored head counts even if the config ties it, since transformers 5 saves every T5 as tied."""
        return self.token_tables.head or (self.token_tables.decoder if self.tie_word_embeddings else HEAD)

    def table(self, name: str, vocab: int, hidden: int, scale: float = 1.0) -> Linear:
        return Linear((Weight(name, (vocab, hidden), sensitive=name == self.head_tensor),), scale=scale)

    def start_token(self, vocab: int) -> int:
        token = self.bos_token_id if self.decoder_start_token_id is None else self.decoder_start_token_id
        if token is None or token >= vocab:
            raise unsupported("decoder_start_token_id", token, "Set it to the token with which the decoder begins.")
        return token


def as_cross_attention(attention: Attention, decoder_layers: int) -> Attention:
    """Returns the attention over the encoder's input that follows this self-attention of the decoder."""
    layer = decoder_layers + attention.layer
    return replace(attention, layer=layer, causal=False, kv_source=KvSource.EARLIER_LAYER, position_bias=None)


def in_encoder(attention: Attention, decoder_layers: int) -> Attention:
    """Returns the self-attention as the encoder has it. Only one pass reads a layer's KV, so two places take turns."""
    layer = 2 * decoder_layers + attention.layer % 2
    return replace(attention, layer=layer, causal=False, kv_source=KvSource.EARLIER_LAYER)


FAMILIES: list[Family] = []
