"""The pre-norm transformer block, and the final norm and head, that every family here shares."""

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

    def __call__(self, ops: Ops[T], h: T) -> T:
        qkv = ops.linear(ops.norm(h, self.attention_norm), self.qkv)  # [tokens, (heads + 2 kv_heads) * head_size]
        h = ops.linear(ops.attention(qkv, self.attention), self.out, residual=h)  # [tokens, hidden]
        inner = ops.linear(ops.norm(h, self.mlp_norm), self.up)  # [tokens, intermediate]
        return ops.linear(inner, self.down, residual=h)


@dataclass(frozen=True)
class Decoder:
    shape: Shape
    tokens: Linear
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    positions: Linear | None = None

    def hidden(self, ops: Ops[T]) -> T:
        h = ops.embed_tokens(self.tokens)
        if self.positions:
            h = ops.embed_positions(self.positions, residual=h)
        for block in self.blocks:
            h = block(ops, h)
        return h

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.norm(hidden, self.norm), self.head)  # [rows, vocab]
