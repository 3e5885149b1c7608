"""The departures that no test of a fix shows. docs/departures.md lists them all."""

import os
import time
from pathlib import Path

import pytest
import transformers
from support import CHECKPOINTS, SINGLE, refusal, trained

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage import staging


def note_the_tokenizers_folder(setup, base):
    folders = []

    class Notes(transformers.PreTrainedTokenizerFast):
        def save_pretrained(self, folder, **settings):
            folders.append(os.path.relpath(folder))
            return super().save_pretrained(folder, **settings)

    trainer = training.build(setup, base, tokenizer=Notes(tokenizer_object=models.tokenizer().backend_tokenizer))
    trainer.save_model("stock")
    hfsavefix.apply()
    trainer.save_model("saved")
    return folders


def test_a_tokenizer_gets_the_staging_folders_path(lab):
    on_stock, ours = lab.run(note_the_tokenizers_folder, SINGLE).results[0]
    assert on_stock == "stock" and ours.startswith(f"saved/{staging.PREFIX}")
    assert (lab.folder / "saved/tokenizer.json").exists()


def resume_with_apply_on_rank_0_alone(setup, base):
    trained(setup, base, **CHECKPOINTS)
    trainer = training.build(setup, base, max_steps=3, **CHECKPOINTS)
    if not trainer.is_world_process_zero():  # on stock it would wait for rank 0 in DDP's first collective
        while not Path("refused").exists():
            time.sleep(0.05)
        return None
    hfsavefix.apply(timeout=1)
    message = refusal(lambda: trainer.train(resume_from_checkpoint=True))
    Path("refused").touch()
    return message


@pytest.mark.slow
def test_a_resume_needs_apply_on_every_rank(lab):
    message = lab.run(resume_with_apply_on_rank_0_alone, Setup("ddp"), timeout=60).results[0]
    assert "rank 1" in message and "hfsavefix.apply()" in message
