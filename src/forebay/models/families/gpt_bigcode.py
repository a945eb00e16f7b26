"""GPT-BigCode, as in StarCoder and SantaCoder: GPT-2 with matrices that are not transposed, and usually one KV head."""

from forebay.models.families import Family, gpt2
from forebay.models.layers import Attention
from forebay.models.model import Model, SelfAttention


class BigCodeConfig(gpt2.CommonConfig):
    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True


def build_bigcode(config: BigCodeConfig) -> Model:
    hidden = config.n_embd
    heads = config.n_head
    kv_heads = 1 if config.multi_query else heads
    size = gpt2.head_size(hidden, heads)
    scale = size**-0.5 if config.scale_attn_weights else 1.0

    def self_attention(layer: int) -> SelfAttention:
        name = f"transformer.h.{layer}.attn"
        attention = Attention(layer=layer, heads=heads, kv_heads=kv_heads, head_size=size, scale=scale)
        return SelfAttention(
            first=gpt2.fused_qkv(f"{name}.c_attn", hidden, attention),
            attention=attention,
            last=gpt2.linear(f"{name}.c_proj", hidden, hidden),
        )

    return gpt2.decoder(config, self_attention, transposed=False)


FAMILIES = [
    Family("gpt_bigcode", "GPTBigCodeForCausalLM", BigCodeConfig, build_bigcode, prepare_config=gpt2.resolve_aliases)
]
