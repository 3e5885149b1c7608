"""A tiny model that bitsandbytes can quantize, with an adapter, as the usual recipes load it."""

import peft
import torch
import transformers

from hfsavefix.selftest import models

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def load(base, settings, dtype=torch.float32):
    quantization = transformers.BitsAndBytesConfig(**settings) if settings else None
    given = {"quantization_config": quantization} if settings else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, torch_dtype=dtype, **given)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that kernel takes only sizes that divide by 64
            module.support_avx512bf16_for_cpu = False
    return model


def adapted(model, **settings):
    """With an adapter that is not zero."""
    torch.manual_seed(3)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM", **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 30
    return model.eval()


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=models.batch("llama")["input_ids"]).logits.float()
