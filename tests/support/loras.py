"""Random LoRA adapters that peft saves, and what peft makes of them."""

import warnings

import peft
import torch
import transformers

from forebay.models.adapters.lora import LoraReader
from forebay.models.registry import read_model


def _base(model_folder):
    has_encoder = transformers.AutoConfig.from_pretrained(model_folder).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return loader.from_pretrained(model_folder, dtype=torch.float32, experts_implementation="eager")


def save_lora(model_folder, folder, seed=0, dtype="float32", strength=0.3, **options):
    """The options are LoraConfig's. With alpha equal to the rank, a layer changes by `strength` of its input's size."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 4, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_base(model_folder), config)
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if ".lora_" in name and weight.ndim == 2:
                spread = (strength if ".lora_B" in name else 1) * weight.shape[1] ** -0.5
                weight.data = weight.data.normal_(0, spread, generator=generator).to(getattr(torch, dtype))
        model.save_pretrained(folder)
    return folder


def peft_model(model_folder, folder):
    """Returns the adapted model in float32."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_base(model_folder), folder).eval()


def peft_logits(model_folder, folder, ids):
    """Returns [tokens, vocab]."""
    with torch.no_grad():
        return peft_model(model_folder, folder)(torch.tensor([ids])).logits[0].numpy()


def add_lora(backend, id, model_folder, folder, shards=1):
    """Loads an adapter as the server process and the engine do between them. Returns the blob's size."""
    reader = LoraReader(read_model(model_folder), 512, shards=shards)
    offset = 0
    lora = reader.measure(reader.locate(folder))
    backend.add_lora(id, lora.ranks)
    for part in reader.parts(lora):
        backend.fill_lora(id, offset, part)
        offset += len(part)
    assert offset == lora.size
    return offset
