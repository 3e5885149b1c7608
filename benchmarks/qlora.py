"""How far each way of merging QLoRA is from the model that was trained, and the extra memory of ours.

    python benchmarks/qlora.py [--model HuggingFaceTB/SmolLM2-135M] [--steps 40] [--dtype bfloat16]

It downloads the model, trains on the first part of the licence's text, and compares logits on the rest. Linux only.
"""

import argparse
import os
import tempfile
from pathlib import Path

import peft
import save
import torch
import transformers
import workload

import hfsavefix

TEXT = Path(__file__).absolute().parents[1] / "LICENSE"
ROW = 64  # tokens


def adapted(base, dtype):
    settings = {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
    }
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel would round the scales in an evaluation
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


@torch.no_grad()
def distances(name, steps, dtype):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt").input_ids[0]
    rows = tokens[: len(tokens) // ROW * ROW].view(-1, ROW)
    trained_on, held_out = rows[:-8], rows[-8:]

    def logits(model):
        return model.eval()(held_out).logits.log_softmax(-1)

    def loaded(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    model = adapted(name, dtype)
    before = logits(model)
    settings = {"max_steps": steps, "learning_rate": 2e-4, "per_device_train_batch_size": 2, "save_strategy": "no"}
    data = [{"input_ids": row, "labels": row} for row in trained_on]
    trainer = transformers.Trainer(model, transformers.TrainingArguments("run", **settings), train_dataset=data)
    with torch.enable_grad():
        trainer.train()
    live = logits(model)
    hfsavefix.save(trainer, "ours", merge_lora=True)
    hfsavefix.save(trainer, "wide", merge_lora=True, dtype="float32")
    hfsavefix.save(trainer, "adapter")
    hfsavefix.recover("adapter", "offline", merge_lora=True)
    results = {
        "hfsavefix": logits(loaded("ours")),
        "hfsavefix, from files": logits(loaded("offline")),
        'hfsavefix, with `dtype="float32"`': logits(loaded("wide")),
        "Into the full-precision base": logits(
            peft.PeftModel.from_pretrained(loaded(name), "adapter").merge_and_unload()
        ),
        "PEFT's, which quantizes again": logits(model.merge_and_unload()),
    }
    return {way: float((result - live).norm() / (live - before).norm()) for way, result in results.items()}


def extra_memory(scale, dtype):
    workload.write_base("llama", scale, f"base-{scale}")
    model = adapted(f"base-{scale}", dtype)
    hfsavefix.save(model, "warm", merge_lora=True)  # mapped files become resident
    return save.sample(lambda: hfsavefix.save(model, "out", merge_lora=True))[1] // save.MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--dtype", default="float32", help="in which the quantized layers compute")
    parser.add_argument("--scales", nargs="*", type=float, default=[0.125, 1])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.chdir(folder)
        lines = [f"{way}: {distance:.2%}" for way, distance in distances(args.model, args.steps, args.dtype).items()]
        lines += [
            f"{round(workload.LAYERS * each)} layers: +{extra_memory(each, args.dtype)} MiB" for each in args.scales
        ]
        os.chdir("..")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
