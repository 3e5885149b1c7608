"""A resume keeps the global batch, and a new rank gets random numbers of its own."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import SINGLE, TRANSFORMERS, moves, read_json, refusal, slow, warnings_in

import hfsavefix
from hfsavefix.selftest import resuming, scripts
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.stacks("4.39")
DDP = Setup("ddp")


def refused(setup, base, **overrides):
    hfsavefix.apply()
    trainer = moves.build(setup, base, **overrides)
    return refusal(lambda: trainer.train(resume_from_checkpoint=True))


def rows_of(steps):
    return [row for step in sorted(steps) if int(step) < 4 for row in steps[step][0]]


@pytest.mark.parametrize("by_stock", [False, slow(True)], ids=["ours", "stocks"])
def test_the_same_flags_on_other_ranks_are_refused_with_flags_that_are_right(lab, by_stock):
    first = moves.steps_of(lab.run(moves.leg, DDP, until=2, fixed=not by_stock))
    same = {"per_device_train_batch_size": 6}
    stock = rows_of({**first, **moves.steps_of(lab.run(moves.leg, SINGLE, resume=True, fixed=False, **same))})
    assert len(set(stock)) < len(stock)

    [message] = lab.run(refused, SINGLE, **same).results
    assert "a global batch of 12, and this run's is 6" in message
    flags = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", message)}
    assert flags == {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    rest = lab.run(moves.leg, SINGLE, resume=True, **flags)
    moves.assert_as_unbroken(lab, {**first, **moves.steps_of(rest)}, moves.plain(DDP))


@pytest.mark.slow
def test_ranks_that_do_not_divide_the_batch_and_ignore_data_skip(lab):
    lab.run(moves.leg, SINGLE, until=2, per_device_train_batch_size=5)
    for message in lab.run(refused, DDP).results:
        assert "No setting keeps it on 2 devices" in message
    steps = moves.steps_of(lab.run(moves.leg, DDP, resume=True, ignore_data_skip=True))
    rows = 10 if TRANSFORMERS < (5,) else 12  # stock takes the checkpoint's batch for each rank, or the flag
    assert {step: len(seen) for step, (seen, _) in steps.items()} == dict.fromkeys("2345", rows)


@pytest.mark.slow
def test_ranks_that_split_each_batch_need_no_other_flags(lab):
    split = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 12}
    steps, _ = moves.moved(lab, DDP, Setup("ddp", ranks=3), by_stock=True, **split)
    moves.assert_as_unbroken(lab, steps, moves.plain(DDP))


@pytest.mark.slow
def test_a_checkpoint_that_does_not_show_its_batch_gets_a_warning(lab):
    steps, run = moves.moved(lab, Setup("fsdp1"), SINGLE, by_stock=True)
    moves.assert_as_unbroken(lab, steps, moves.plain(DDP))
    assert ["Unless that was 12" in line for line in warnings_in(run.logs[0])] == [True]


@pytest.mark.stacks("4.57")
def test_the_users_batch_holds_and_is_passed_on(lab):
    lab.run(moves.leg, DDP, until=2)
    stock = moves.steps_of(lab.run(moves.leg, SINGLE, resume=True, fixed=False))
    assert len(stock["2"][0]) == (6 if TRANSFORMERS < (5,) else 12)
    assert len(moves.steps_of(lab.run(moves.leg, SINGLE, resume=True, until=3))["2"][0]) == 12
    if TRANSFORMERS < (5,):  # the next resume would take it
        assert read_json(lab.folder / "run/checkpoint-3/trainer_state.json")["train_batch_size"] == 12


def set_the_batch_in_other_ways(setup, base):
    class OwnLoader(transformers.Trainer):
        batch = 6

        def get_train_dataloader(self):
            rows = torch.utils.data.DataLoader(self.train_dataset, self.batch, collate_fn=self.data_collator)
            return self.accelerator.prepare(rows)

    class Trial(transformers.Trainer):
        def _hp_search_setup(self, trial):
            self.args.per_device_train_batch_size = self._train_batch_size = 4

    def train(fixed, resume=None, batch=6, **settings):
        hfsavefix.apply() if fixed else hfsavefix.revert()
        settings = {"save_strategy": "no"} | settings if resume else {"max_steps": 2, "save_steps": 2} | settings
        trainer = moves.build(
            setup, base, **{"save_strategy": "steps", "per_device_train_batch_size": batch} | settings
        )
        trainer.train(resume)
        return resuming.digest(trainer.model)

    def assert_as_on_stock(**settings):
        assert train(True, True, **settings) == train(False, True, **settings)

    for fixed in (False, True):
        shutil.rmtree("run", ignore_errors=True)
        train(fixed, trainer_class=Trial)
        assert_as_on_stock(trainer_class=Trial)

        train(fixed)
        if TRANSFORMERS < (5,):  # the flag is left out, and stock takes the checkpoint's
            assert_as_on_stock(batch=8)
        train(True, True, gradient_accumulation_steps=8, max_steps=-1, num_train_epochs=1)  # no step is left
        state = Path("run/checkpoint-2/trainer_state.json")
        state.write_text(json.dumps({**read_json(state), "global_step": 1}))
        assert_as_on_stock(gradient_accumulation_steps=2)

        train(fixed, trainer_class=OwnLoader, batch=2)
        assert_as_on_stock(trainer_class=OwnLoader, batch=3)
    OwnLoader.batch = 4
    return refusal(lambda: train(True, True, trainer_class=OwnLoader, batch=2))


@pytest.mark.slow
@pytest.mark.stacks("4.57")
def test_the_users_batch_may_come_from_a_trial_a_loader_or_the_checkpoint(lab):
    assert "a global batch of 6, and this run's is 4" in lab.run(set_the_batch_in_other_ways, SINGLE).results[0]


@pytest.mark.slow
def test_auto_find_batch_size_keeps_the_checkpoints(lab):
    lab.run(moves.leg, SINGLE, until=2)
    run = lab.run(moves.leg, SINGLE, resume=True, per_device_train_batch_size=48, auto_find_batch_size=True)
    assert len(moves.steps_of(run)["2"][0]) == 12


def draws(setup, base, fixed, resume=None):
    """What dropout would draw in each step."""
    if fixed:
        hfsavefix.apply()
    trainer, drawn = moves.build(setup, base, max_steps=4, save_strategy="steps", save_steps=2), []
    trainer.model.register_forward_pre_hook(lambda *_: drawn.append(torch.rand(1).item()))
    trainer.add_callback(scripts.AtStep(3, lambda: setattr(trainer.control, "should_training_stop", True)))
    trainer.train(resume_from_checkpoint=resume)
    return drawn


@pytest.mark.slow
def test_a_rank_without_an_rng_file_does_not_replay_step_0(lab):
    unbroken = lab.run(draws, DDP, fixed=True).results[0]
    shutil.rmtree(lab.folder / "run/checkpoint-3", ignore_errors=True)
    four, flags = Setup("ddp", ranks=4), {"resume": "run/checkpoint-2"}
    stock = lab.run(draws, four, fixed=False, **flags).results
    assert stock[2] == stock[3] and (stock[3][0] == unbroken[0] or TRANSFORMERS < (4, 40))
    ours = [each[0] for each in lab.run(draws, four, fixed=True, **flags).results]
    assert ours[:2] == [unbroken[2]] * 2
    if version("accelerate") >= (0, 29):  # before, all ranks shuffle with this generator, so must share it
        assert len({*ours[2:], *unbroken}) == 2 + len(unbroken)
    assert unbroken[0] not in ours


@pytest.mark.slow
def test_new_ranks_draw_the_same_order_of_rows_as_the_old(lab):
    """This sampler draws from the global generator, on each rank. So each epoch must still have each row once."""
    by_length = {"group_by_length": True} if TRANSFORMERS < (5, 2) else {"train_sampling_strategy": "group_by_length"}
    steps, _ = moves.moved(lab, DDP, Setup("ddp", ranks=3), max_steps=8, **by_length)
    assert len({row for step in "4567" for row in steps[step][0]}) == moves.ROWS
