"""Side files are part of the model: no save leaves new weights with the old model's, or returns without its own."""

import errno
import os
import shutil
from pathlib import Path

import numpy
import pytest
import transformers
from support import CHECKPOINTS, SINGLE, TRANSFORMERS, read_json, refusal, snapshot, trained, warnings_in
from support.model_folders import llama

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage.aside import NAME as ASIDE

LORA = Setup("single", ranks=1, tuning="lora")


def chatty():
    tokenizer = models.tokenizer()
    tokenizer.chat_template = {"default": "old", "tool_use": "older"}
    return tokenizer


def unserialisable():
    tokenizer = models.tokenizer()
    tokenizer.init_kwargs["hook"] = object()
    return tokenizer


def save_without_a_tokenizer(setup, base, how):
    class Overriding(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "mine.txt").touch()

    hfsavefix.apply()
    kind, tokenizer = Overriding if how == "override" else None, None if how == "collator" else unserialisable()
    trainer = training.build(setup, base, kind, tokenizer=tokenizer, **CHECKPOINTS)
    if how == "collator":
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: collate(rows)
        trainer.data_collator.tokenizer = unserialisable()
    trainer.train()
    if how == "model":
        message = refusal(lambda: hfsavefix.save(trainer.model, "saved", processing_class=tokenizer))
    else:
        message = refusal(lambda: trainer.save_model("saved"))
    training.record_logits(trainer, setup)
    return message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "how"),
    [
        (SINGLE, "collator"),
        (SINGLE, "model"),
        (LORA, "trainer"),
        (Setup("fsdp1"), "trainer"),
        (Setup("fsdp1"), "override"),
    ],
)
def test_a_tokenizer_that_cannot_be_saved_raises_after_the_weights_are_published(lab, setup, how):
    if how == "collator" and TRANSFORMERS < (4, 51):
        pytest.skip("this release does not save the collator's")
    saved = lab.folder / "saved"
    chatty().save_pretrained(saved)
    old = snapshot(saved)
    run = lab.run(save_without_a_tokenizer, setup, how=how)
    assert len(set(run.results)) == 1 and "weights ARE saved" in run.results[0] and ASIDE in run.results[0]
    assert "before training" in warnings_in(run.logs[0])[0]
    assert snapshot(saved / ASIDE) == old and not old.keys() & snapshot(saved).keys()
    assert (saved / "mine.txt").exists() == (how == "override") and not list(lab.folder.glob("*/_rescue*"))
    assert hfsavefix.check(lab.folder / "run/checkpoint-2").resumable
    lab.assert_right(setup)


def test_a_processor_that_cannot_be_saved_takes_its_own_files_aside(tmp_path):
    models.tokenizer().save_pretrained(tmp_path)
    processor = transformers.Wav2Vec2FeatureExtractor()
    processor.save_pretrained(tmp_path)
    processor.hook = object()
    with pytest.raises(hfsavefix.SaveError, match=r"weights ARE saved.*processor cannot be saved"):
        hfsavefix.save(llama(), tmp_path, processing_class=processor)
    assert os.listdir(tmp_path / ASIDE) == ["preprocessor_config.json"] and (tmp_path / "tokenizer.json").exists()


def test_an_earlier_saves_chat_template_does_not_outlive_its_tokenizer(tmp_path):
    hfsavefix.save(llama(), tmp_path, processing_class=chatty())
    hfsavefix.save(llama(1), tmp_path, processing_class=models.tokenizer())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    (tmp_path / "chat_template.jinja").write_text("the script's own")
    hfsavefix.save(llama(2), tmp_path, processing_class=models.tokenizer())
    assert (tmp_path / "chat_template.jinja").exists()


ERRORS = {
    "python": lambda folder: OSError(errno.EIO, os.strerror(errno.EIO), os.path.join(folder, "tokenizer.json")),
    "rust": lambda folder: Exception("Input/output error (os error 5)"),
    "lost vocabulary": lambda folder: FileNotFoundError(errno.ENOENT, "No such file", "/gone/tokenizer.model"),
}


@pytest.mark.parametrize("has_trainer", [True, False])
@pytest.mark.parametrize("error", ERRORS)
def test_a_failed_write_of_the_tokenizer_leaves_the_old_model(tmp_path, error, has_trainer):
    def fail(folder):
        raise ERRORS[error](folder)

    saved, tokenizer, source = tmp_path / "saved", models.tokenizer(), llama(1)
    hfsavefix.save(llama(), saved, processing_class=tokenizer)
    before, tokenizer.save_pretrained = snapshot(saved), fail
    if has_trainer:
        source = transformers.Trainer(source, transformers.TrainingArguments(str(saved), report_to=[], use_cpu=True))
    message = refusal(lambda: hfsavefix.save(source, saved, processing_class=tokenizer))
    is_the_disks = error != "lost vocabulary"
    assert (snapshot(saved) == before) == is_the_disks and ("weights ARE saved" in message) != is_the_disks


def test_a_generation_config_loses_only_the_fields_that_would_not_load(tmp_path, caplog):
    model = llama()
    hfsavefix.save(model, tmp_path)
    fields = {"eos_token_id": numpy.int64(7), "do_sample": True, "num_return_sequences": 2}
    vars(model.generation_config).update(fields, max_new_tokens=-1, early_stopping="sometimes")
    hfsavefix.save(model, tmp_path)
    assert "without early_stopping, max_new_tokens, which" in caplog.text
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path).generation_config
    assert {name: getattr(loaded, name) for name in fields} == fields and loaded.max_new_tokens is None


def merge_into_the_adapters_folder(setup, base, how):
    hfsavefix.apply()
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    model = trainer.model
    model.save_pretrained("saved/a save of its own")
    model.add_adapter("second", model.peft_config["default"])
    trainer.save_model("saved")
    shutil.copytree("saved", "before")
    if how == "save":
        hfsavefix.save(trainer, "saved", merge_lora=True)
    elif how == "recover":
        assert "is the source" in refusal(lambda: hfsavefix.recover("saved", "saved", merge_lora=True, overwrite=True))
        hfsavefix.recover("saved/a save of its own", "saved", merge_lora=True, overwrite=True)
    elif how == "save_model":
        trainer.model = trainer.model_wrapped = model.merge_and_unload()
        trainer.save_model("saved")
    else:
        model.merge_and_unload().save_pretrained("saved")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["save", "recover", "save_model", "save_pretrained"])
def test_a_merged_model_moves_the_adapter_into_a_subfolder(lab, how):
    lab.run(merge_into_the_adapters_folder, LORA, how=how)
    saved, before = lab.folder / "saved", snapshot(lab.folder / "before")
    adapters = {name: digest for name, digest in before.items() if name.startswith("adapter_")}
    assert len(adapters) == 2 and snapshot(saved / ASIDE) == adapters
    for subfolder in ("second", "a save of its own"):  # the loader does not look there
        assert snapshot(saved / subfolder) == snapshot(lab.folder / "before" / subfolder) != {}
    assert not adapters.keys() & snapshot(saved).keys() and read_json(saved / "config.json")
    lab.assert_loads_as_live(LORA, tolerance=1e-4)
    lab.assert_loads_as_live(LORA, f"saved/{ASIDE}")
