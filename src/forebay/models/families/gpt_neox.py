"""GPT-NeoX, as in Pythia: rotary embeddings on a part of each head, and usually attention and the MLP side by side."""

from dataclasses import dataclass
from typing import ClassVar

from forebay.models.config import Count, Positive, activation
from forebay.models.families import Family, gpt2
from forebay.models.layers import Attention, Norm, layer_norm
from forebay.models.model import Block, InputEmbedding, LanguageHead, Mlp, Model, Residual, SelfAttention, Shape
from forebay.models.ops import Ops, T
from forebay.models.rotary import RotaryFields, read_rotary


class NeoXConfig(RotaryFields, kw_only=True):
    vocab_size: Count = 50_432
    hidden_size: Count = 6144
    intermediate_size: Count = 24_576
    num_hidden_layers: Count = 44
    num_attention_heads: Count = 64
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    use_parallel_residual: bool = True
    attention_bias: bool = True
    rotary_pct: Positive = 0.25
    rotary_emb_base: Positive = 10_000
    """transformers 4 saves these two in place of `rope_parameters`."""

    allows_partial_rotary: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.partial_rotary_factor = self.rotary_pct
        self.rope_theta = self.rotary_emb_base


@dataclass(frozen=True)
class ParallelSublayers:
    """Attention and an MLP that both read the block's input, each through its own norm. Their results are summed."""

    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    mixes_tokens = True

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        return self.attention.begin(ops, x, norm)

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        assert residual is not None, "The residual is also the MLP's input."
        inner = self.mlp.begin(ops, residual, self.mlp_norm)
        return self.mlp.finish(ops, inner, self.attention.finish(ops, begun, residual))


def build_neox(config: NeoXConfig) -> Model:
    hidden = config.hidden_size
    inner = config.intermediate_size
    heads = config.num_attention_heads
    size = gpt2.head_size(hidden, heads, "num_attention_heads")
    rotary, context = read_rotary(config, size)
    act = activation("hidden_act", config.hidden_act)

    def norm(name: str) -> Norm:
        return layer_norm(name, hidden, config.layer_norm_eps)

    def block(layer: int) -> Block:
        name = f"gpt_neox.layers.{layer}"
        attention = Attention(layer=layer, heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, rotary=rotary)
        self_attention = SelfAttention(
            first=gpt2.fused_qkv(f"{name}.attention.query_key_value", hidden, attention, config.attention_bias),
            attention=attention,
            last=gpt2.linear(f"{name}.attention.dense", hidden, hidden, bias=config.attention_bias),
        )
        mlp = Mlp(
            first=gpt2.linear(f"{name}.mlp.dense_h_to_4h", hidden, inner, act),
            last=gpt2.linear(f"{name}.mlp.dense_4h_to_h", inner, hidden),
        )
        attention_norm = norm(f"{name}.input_layernorm")
        mlp_norm = norm(f"{name}.post_attention_layernorm")
        if config.use_parallel_residual:
            return (Residual(attention_norm, ParallelSublayers(self_attention, mlp_norm, mlp)),)
        return Residual(attention_norm, self_attention), Residual(mlp_norm, mlp)

    tokens = gpt2.table("gpt_neox.embed_in", config.vocab_size, hidden)
    output = tokens if config.tie_word_embeddings else gpt2.table("lm_head", config.vocab_size, hidden)
    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=context),
        embedding=InputEmbedding(tokens),
        blocks=tuple(block(layer) for layer in range(config.num_hidden_layers)),
        head=LanguageHead(norm("gpt_neox.final_layer_norm"), output),
    )


_CAUSAL_MASKS = (r"\.attention\.(masked_)?bias$",)

FAMILIES = [Family("gpt_neox", "GPTNeoXForCausalLM", NeoXConfig, build_neox, _CAUSAL_MASKS)]
