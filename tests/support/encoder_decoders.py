"""Small random encoder-decoders that transformers saves, and the steps that run one on a back end."""

from itertools import pairwise

from forebay.backends.protocol import EncoderChunk
from tests.support.checkpoints import scatter

# As in `SMALL`, no dimension is a multiple of a tile, a vector or a page. The two stacks differ wherever they can.
SMALL_T5 = {
    "vocab_size": 211,
    "d_model": 60,
    "d_kv": 14,
    "d_ff": 83,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
SMALL_BART = {
    "vocab_size": 211,
    "d_model": 60,
    "max_position_embeddings": 700,
    "encoder_layers": 3,
    "encoder_ffn_dim": 83,
    "encoder_attention_heads": 4,
    "decoder_layers": 2,
    "decoder_ffn_dim": 71,
    "decoder_attention_heads": 6,
}
ENCODER_DECODERS = {
    "t5": ("t5", {}),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "t5-buckets": (
        "t5",
        {
            "feed_forward_proj": "gated-silu",
            "relative_attention_num_buckets": 12,
            "relative_attention_max_distance": 50,
        },
    ),
    "mt5": ("mt5", {"tie_word_embeddings": False}),
    "umt5": ("umt5", {}),
    "bart": ("bart", {}),
    "bart-scaled": ("bart", {"scale_embedding": True, "activation_function": "relu", "tie_word_embeddings": False}),
}
"""Each entry is a model type, with the fields that it adds to its sizes."""


def save_encoder_decoder(folder, name="flan-t5", dtype="float32", **config):
    """Saves an entry of `ENCODER_DECODERS` as `save_random` saves a decoder, and returns it in float32."""
    import torch
    import transformers

    torch.manual_seed(0)
    family, fields = ENCODER_DECODERS[name]
    settings = (SMALL_BART if family == "bart" else SMALL_T5) | fields | config
    loader = transformers.AutoModelForSeq2SeqLM
    model = loader.from_config(transformers.AutoConfig.for_model(family, **settings))
    if not settings.get("tie_word_embeddings", True):  # transformers ties a new T5 whatever its config says.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    scatter(model)
    for tensor, weight in model.state_dict().items():
        if tensor.endswith(("relative_attention_bias.weight", "final_logits_bias")):
            weight.normal_(0, 1)
        elif tensor.endswith(".q.weight"):
            weight *= settings["d_kv"] ** -0.5  # T5 has no scale on its scores, and learns small queries.
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return loader.from_pretrained(folder, dtype=torch.float32).eval()


def expected_logits(oracle, ids, decoder_ids):
    import torch

    with torch.no_grad():
        return oracle(input_ids=torch.tensor([ids]), decoder_input_ids=torch.tensor([decoder_ids])).logits[0].numpy()


def tiles(backend, ids):
    return -(-len(ids) // backend.page_tokens) * backend.costs.encoder_passes


def encode(backend, ids, first_page, cuts=(), **fields):
    """Encodes an input in steps that end at the `cuts`, and returns the fields through which a `Chunk` names it."""
    table = range(first_page, first_page - (-len(ids) // backend.page_tokens))
    for start, end in pairwise([0, *cuts, tiles(backend, ids)]):
        backend.encode([EncoderChunk(ids, table, start, end, **fields)])
        assert backend.submit([])() == []
    return {"encoder_table": table, "encoder_length": len(ids)}
