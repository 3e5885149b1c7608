"""Fine-tunes distilgpt2 for a few steps and saves it. The first two lines of `main` are all that hfsavefix asks for.

    torchrun --nproc_per_node 2 examples/finetune.py ddp out
    torchrun --nproc_per_node 2 examples/finetune.py fsdp out
    torchrun --nproc_per_node 2 examples/finetune.py zero3 out

Each is set up in the way that loses the model without hfsavefix. As written it needs two GPUs.
"""

import argparse
import os

import accelerate
import transformers

TEXT = "When save_model returns, the folder holds the complete model. Otherwise it raises, and nothing is lost."


def backend_arguments(backend):
    if backend == "fsdp":
        os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"  # transformers 4 reads it from here
        config = {"state_dict_type": "SHARDED_STATE_DICT", "transformer_layer_cls_to_wrap": ["GPT2Block"]}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    if backend == "zero3":
        zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": False}
        batches = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        return {"deepspeed": {**batches, "fp16": {"enabled": False}, "zero_optimization": zero}}
    return {}


def main(backend, output_dir, model_name="distilbert/distilgpt2", **training_arguments):
    import hfsavefix

    hfsavefix.apply()

    args = transformers.TrainingArguments(
        output_dir,
        max_steps=3,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        save_strategy="no",
        report_to=[],
        **{**backend_arguments(backend), **training_arguments},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    if backend == "ddp":
        model = accelerate.Accelerator(cpu=args.use_cpu).prepare(model)
    tokens = tokenizer(TEXT)["input_ids"]
    trainer = transformers.Trainer(
        model=model, args=args, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(output_dir)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=["ddp", "fsdp", "zero3"])
    parser.add_argument("output_dir")
    parser.add_argument("--model-name", default="distilbert/distilgpt2")
    main(**vars(parser.parse_args()))
