"""A training loop without Trainer. One line saves the model, however accelerate has wrapped or sharded it.

accelerate launch --num_processes 2 --use_fsdp examples/accelerate_loop.py distilbert/distilgpt2 out
"""

import sys

import accelerate
import torch
import transformers

import hfsavefix


def main(model_name, output_dir, accelerator=None):
    accelerator = accelerator or accelerate.Accelerator()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-4))
    tokens = tokenizer("The folder holds the complete model.", return_tensors="pt").input_ids.to(accelerator.device)
    for _ in range(3):
        accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()

    hfsavefix.save(model, output_dir, processing_class=tokenizer)  # on every rank
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
