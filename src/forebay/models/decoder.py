"""The pre-norm transformer block, and the final norm and head, that every family of language models shares."""

from dataclasses import dataclass

from forebay.models.ops import Attention, Linear, Norm, Ops, Shape, T


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    out_norm: Norm | None = None
    down_norm: Norm | None = None

    def attend(self, ops: Ops[T], h: T) -> T:
        qkv = ops.linear(ops.norm(h, self.attention_norm), self.qkv)  # [tokens, (heads + 2 kv_heads) * head_size]
        return ops.attention(qkv, self.attention)  # [tokens, heads * head_size]

    def finish(self, ops: Ops[T], attended: T, h: T) -> T:
        h = _add(ops, h, attended, self.out, self.out_norm)  # [tokens, hidden]
        inner = ops.linear(ops.norm(h, self.mlp_norm), self.up)  # [tokens, intermediate]
        return _add(ops, h, inner, self.down, self.down_norm)


def _add(ops: Ops[T], h: T, x: T, layer: Linear, norm: Norm | None) -> T:
    return ops.norm(ops.linear(x, layer), norm, residual=h) if norm else ops.linear(x, layer, residual=h)


@dataclass(frozen=True)
class Decoder:
    shape: Shape
    tokens: Linear
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    positions: Linear | None = None
    given_scale: float = 1.0

    def hidden(self, ops: Ops[T]) -> tuple[T, ...]:
        h = ops.embed_tokens(self.tokens, self.given_scale)
        if self.positions:
            h = ops.embed_positions(self.positions, residual=h)
        for block in self.blocks[:-1]:
            h = block.finish(ops, block.attend(ops, h), h)
        return self.blocks[-1].attend(ops, h), h

    def logits(self, ops: Ops[T], hidden: tuple[T, ...]) -> T:
        return ops.linear(ops.norm(self.blocks[-1].finish(ops, *hidden), self.norm), self.head)  # [rows, vocab]
