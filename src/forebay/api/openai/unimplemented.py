"""The fields of other servers that Forebay refuses, and the base of every body, which refuses them."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from forebay.api.openai.fields import refuse

# A request that lists llama.cpp's default samplers asks for no more than one that leaves the field out.
_LLAMA_CPP_DEFAULT_SAMPLERS = (
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)
# These fields would change the answer and are not implemented. Each is listed with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "verbosity": ("medium",),
    # vLLM
    "include_reasoning": (True,),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "thinking_token_budget": (-1,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp. Settings such as mirostat_tau and dry_base do nothing while their sampler is off, so they may pass.
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "samplers": ([], "", *_LLAMA_CPP_DEFAULT_SAMPLERS),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (0, -1),
    "xtc_probability": (0,),
    # These are other servers' fields, which a client that is written for several servers sends too.
    "ebnf": ("",),
    "mirostat_mode": (0,),
    "regex": ("",),
    "stop_regex": ("", []),
    "system": ("",),
    "top_a": (0,),
}
UNIMPLEMENTED_IN_RESPONSES: dict[str, tuple[object, ...]] = {
    "conversation": (),
    "background": (False,),
    "prompt": (),
    "context_management": ([],),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "echo": (False,),
    "n": (1,),
}
if TYPE_CHECKING:
    _Unimplemented = Struct
else:
    _Unimplemented = msgspec.defstruct("_Unimplemented", [(name, Any, None) for name in UNIMPLEMENTED], kw_only=True)


class Body(_Unimplemented, kw_only=True):
    model: str | None = None

    def refuse_unimplemented(self) -> None:
        for name, harmless in UNIMPLEMENTED.items():
            refuse(name, getattr(self, name), *harmless)
