"""`mirror`: a run outlives its disk."""

import contextlib
import dataclasses
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers
from support import SINGLE, TRANSFORMERS, moves, preemption, read_json, refusal, stores, tensors, warnings_in
from support.preemption import RECORD, assert_ends_right, error_in, script, wait_for, wipe

import hfsavefix
from hfsavefix.selftest import scripts
from hfsavefix.selftest.setups import Setup

IN_A_FOLDER = pytest.mark.parametrize("store", ["folder"], indirect=True)
IN_A_BUCKET = pytest.mark.parametrize("store", ["minio"], indirect=True)
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
BEST.update({"metric_for_best_model": "loss", "greater_is_better": True})  # so the first step's is the best


def once_mirrored(store, step, then):
    """At the next step, waits until this checkpoint is in the mirror."""
    return [[step + 1, "wait_for_the_mirror", f"{store.url}/checkpoint-{step}/{RECORD}"], [step + 1, *then]]


@pytest.mark.stacks("4.39", cases=["folder"])
def test_the_same_script_goes_on_with_an_empty_disk_and_other_ranks(lab, store):
    settings = {**store.options, "save_total_limit": 2}
    assert lab.start(script, Setup("zero3"), events=[[3, "term", 1]], **settings).codes == [143] * 2
    wipe(lab)
    assert lab.run(script, SINGLE, **settings).results == [[4, 5, 6, 7, 8]]
    assert_ends_right(lab, Setup("zero3"), store)
    assert len(store.names("checkpoint-*")) == 2
    assert "tokenizer.json" in store.names()
    assert not list(lab.folder.glob("run/_*"))


@pytest.mark.slow
def test_a_torn_upload_is_skipped_and_then_cleared_away(lab, store):
    events = once_mirrored(store, 2, ["term", 0])
    assert lab.start(script, SINGLE, events=events, **store.options).codes == [143]
    (receipt,) = store.names("checkpoint-3/_uploaded-*")
    store.write(f"checkpoint-3/{receipt}", store.read(f"checkpoint-3/{receipt}").replace(b"committed", b"unknown"))
    store.remove(f"checkpoint-3/{RECORD}")
    wipe(lab)
    assert lab.run(script, SINGLE, **store.options).results == [[3, 4, 5, 6, 7, 8]]
    assert_ends_right(lab, SINGLE, store)
    assert "checkpoint-3" not in store.names()


@pytest.mark.slow
@IN_A_FOLDER
def test_without_auto_resume_it_serves_resume_from_checkpoint_and_refuses_a_run_that_starts_afresh(lab, store):
    settings = {**store.options, "auto_resume": False}
    assert lab.start(script, SINGLE, events=once_mirrored(store, 2, ["kill", 0]), **settings).codes == [-9]
    wipe(lab)
    assert lab.run(script, SINGLE, resume=True, **settings).results == [[3, 4, 5, 6, 7, 8]]
    wipe(lab)
    before = store.contents()
    assert "this run starts at step 0" in error_in(lab.start(script, SINGLE, save_total_limit=1, **settings))
    assert store.contents() == before


@pytest.mark.slow
@IN_A_FOLDER
def test_a_disk_that_is_ahead_of_the_mirror_and_one_that_is_behind(lab, store):
    assert lab.start(script, SINGLE, events=[[2, "term", 0]], **store.options).codes == [143]
    shutil.copytree(lab.folder / "run", lab.folder / "behind")
    assert lab.start(script, SINGLE, events=[[5, "kill", 0]], delay=30, **store.options).codes == [-9]
    assert "fetched" not in lab.start(script, SINGLE, events=[[5, "term", 0]], **store.options).logs[0]
    wipe(lab)
    (lab.folder / "behind").rename(lab.folder / "run")
    # As a script does that looks for the last checkpoint itself.
    assert lab.run(script, SINGLE, resume="run/checkpoint-2", **store.options).results == [[6, 7, 8]]
    assert_ends_right(lab, SINGLE, store)


@pytest.mark.slow
@IN_A_FOLDER
@pytest.mark.stacks("4.39")
def test_a_slow_store_skips_to_the_newest_and_still_gets_the_best(lab, store):
    settings = {**store.options, **BEST, "save_total_limit": 1}
    assert lab.start(script, SINGLE, events=[[6, "term", 0]], delay=0.4, **settings).codes == [143]
    assert store.names("checkpoint-*") == ["checkpoint-1", "checkpoint-6"]
    wipe(lab)
    assert lab.run(script, SINGLE, **settings).results == [[7, 8]]
    assert_ends_right(lab, SINGLE, store, **BEST, save_strategy="steps")
    wipe(lab)
    assert lab.run(script, SINGLE, **settings).results == [[]]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero3"])
@IN_A_FOLDER
def test_nodes_with_separate_disks(lab, store, backend):
    two_nodes, settings = Setup(backend, ranks_per_node=1), {**store.options, "separate_disks": True}
    assert lab.start(script, two_nodes, events=[[3, "term", 0]], delay=0.05, **settings).codes == [143] * 2
    assert len(store.names("checkpoint-3/_uploaded-*")) == 2
    wipe(lab, "node-1")
    assert lab.start(script, two_nodes, events=[[5, "term", 1]], **settings).codes == [143] * 2
    three_nodes = dataclasses.replace(two_nodes, ranks=3)
    assert lab.run(script, three_nodes, **settings).results == [[6, 7, 8]] * 3
    assert_ends_right(lab, two_nodes, store)


@pytest.mark.slow
@IN_A_FOLDER
def test_only_a_first_checkpoint_that_loses_a_disk_before_its_upload_is_set_aside(lab, store):
    two_nodes, settings = Setup("ddp", ranks_per_node=1), {**store.options, "separate_disks": True}
    lab.start(script, two_nodes, events=[[5, "kill", 0]], delay=30, save_total_limit=1, **settings)
    wipe(lab, "node-0")
    assert "has no complete checkpoint" in error_in(lab.start(script, two_nodes, **settings))
    wipe(lab, "node-*")
    lab.start(script, two_nodes, events=[[3, "kill", 0]], delay=30, **settings)
    wipe(lab, "node-0")
    assert lab.run(script, two_nodes, **settings).results[0][0] == 1
    assert len(list(lab.folder.glob("node-1/run/_part-of-checkpoint-2-*/rng_state_1.pth"))) == 1
    assert_ends_right(lab, two_nodes, store)


@pytest.mark.slow
@IN_A_FOLDER
def test_a_checkpoint_that_only_one_disk_has_reaches_the_others_through_the_mirror(lab, store):
    settings = {**store.options, "separate_disks": True}
    lab.start(script, Setup("zero3"), events=[[3, "kill", 0]], delay=30, **settings)
    (lab.folder / "node-0").rename(lab.folder / "node-1")
    assert lab.run(script, Setup("zero3", ranks_per_node=1), **settings).results[0][0] == 3
    assert_ends_right(lab, Setup("zero3"), store)


@pytest.mark.slow
@IN_A_FOLDER
def test_nodes_that_share_a_disk_share_its_files(lab, store):
    setup = Setup("zero3", ranks_per_node=1)
    assert lab.start(script, setup, events=[[3, "term", 0]], **store.options).codes == [143] * 2
    first, second = (set(read_json(path)["files"]) for path in Path(store.root).glob("checkpoint-3/_uploaded-*"))
    assert first and second and first.isdisjoint(second)
    wipe(lab)
    assert lab.run(script, setup, **store.options).results == [[4, 5, 6, 7, 8]] * 2
    assert_ends_right(lab, setup, store)


@pytest.mark.slow
def test_a_store_that_goes_away_and_comes_back(lab, store):
    events = [*once_mirrored(store, 2, ["hand_over", "away"]), [6, "hand_over", "back"]]
    events += [[6, "wait_for_the_mirror", f"{store.url}/checkpoint-4/{RECORD}"]]
    with ThreadPoolExecutor() as pool:
        run = pool.submit(lab.run, script, SINGLE, events=events, save_total_limit=1, **store.options)
        for name, action in (("away", store.go_away), ("back", store.come_back)):
            wait_for(lambda name=name: (lab.folder / name).exists() or run.done())
            if name == "back":
                wait_for(lambda: list(lab.folder.glob("run/_mirror*/*")) and not time.sleep(2))
            action()
            (lab.folder / name).unlink(missing_ok=True)
    run.result()
    assert_ends_right(lab, SINGLE, store)
    assert store.names("checkpoint-*") == ["checkpoint-8"]


def lose_the_store(setup, base, mirror, env):
    preemption.be_impatient()
    hfsavefix.apply(mirror=mirror)
    trainer = moves.build(setup, base, save_strategy="steps", save_steps=2)
    if trainer.is_world_process_zero():
        trainer.add_callback(scripts.AtStep(1, stores.Folder(Path.cwd()).go_away))
    trainer.train()
    return trainer.state.global_step, refusal(trainer.save_model)


@pytest.mark.slow
@IN_A_FOLDER
def test_training_outlives_the_store_and_the_final_save_raises_on_every_rank(lab, store):
    run = lab.run(lose_the_store, Setup("fsdp1"), **store.options)
    for step, message in run.results:
        assert step == moves.STEPS
        assert "The local folder is complete" in message
    assert "It will be tried again" in warnings_in(run.logs[0])[0] and "is missing checkpoint-6" in run.logs[0]
    assert hfsavefix.check(lab.folder / "run", deep=True).ok


def with_many_files(setup, base, mirror, env):
    class Many(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            for number in range(1100):
                Path(f"run/checkpoint-{state.global_step}/mine-{number}.txt").write_text(str(number))

    os.environ.update(env)
    hfsavefix.apply(auto_resume=True, mirror=mirror)
    trainer = moves.build(setup, base, max_steps=1)
    trainer.add_callback(Many())
    trainer.train()
    return len(list(Path("run/checkpoint-1").glob("mine-*")))


@pytest.mark.slow
@IN_A_BUCKET
def test_a_checkpoint_of_more_than_1000_files(lab, store):
    lab.run(with_many_files, SINGLE, **store.options)
    wipe(lab)
    run = lab.run(with_many_files, SINGLE, **store.options)
    assert run.results == [1100]
    assert "no step is trained" in run.logs[0]


def save_in_several_ways(setup, base, mirror, env):
    os.environ.update(env)
    hfsavefix.apply(mirror=mirror)
    trainer = moves.build(setup, base, max_steps=2)
    trainer.model.save_pretrained("run/before")
    trainer.add_callback(scripts.AtStep(1, lambda: trainer.save_model("run/during")))
    trainer.train()
    Path("run/.env").write_text("mine")
    trainer.save_model()
    trainer.model.save_pretrained("run/pretrained")
    hfsavefix.save(trainer, "run/unpatched")
    trainer.save_model("outside")
    hfsavefix.apply(mirror=mirror, max_shard_size="15KB")
    trainer.save_model("run/final")
    second = moves.build(setup, base, max_steps=1, output_dir="second")
    second.train()
    second.save_model()


@pytest.mark.slow
def test_each_save_in_output_dir_is_mirrored_and_nothing_stale_shadows_it(lab, store):
    store.write("final/model.safetensors", b"someone else's")
    store.write("notes.txt", b"someone else's")
    run = lab.run(save_in_several_ways, SINGLE, **store.options)
    copy = store.download(lab.folder / "downloaded")
    for name in ("", "before", "during", "pretrained", "unpatched", "final", "second"):
        local = lab.folder / ("second" if name == "second" else f"run/{name}")
        assert tensors(copy / name).keys() == tensors(local).keys()
        assert all(tensors(copy / name)[key].equal(value) for key, value in tensors(local).items())
    assert (copy / "final/_replaced-hfsavefix/model.safetensors").read_text() == (copy / "notes.txt").read_text()
    assert not (copy / ".env").exists()
    assert "outside is outside output_dir, so it is not mirrored" in run.logs[0]


@pytest.mark.slow
@IN_A_FOLDER
def test_rotation_deletes_only_what_was_uploaded(lab, store):
    store.write("checkpoint-1/optimizer.pt", b"someone else's")
    store.write("checkpoint-2/notes.txt", b"someone else's")
    lab.run(script, SINGLE, events=once_mirrored(store, 2, ["stop", 0])[:1], save_total_limit=1, **store.options)
    assert store.names("checkpoint-[12]/*") == ["notes.txt", "optimizer.pt"]
    assert store.names("checkpoint-*") == ["checkpoint-1", "checkpoint-2", "checkpoint-8"]


def written_twice(setup, base, mirror, env, delay):
    first = Path(mirror, "checkpoint-4", RECORD)

    class Twice(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            """Step 4 ends one."""
            wait_for(first.exists)
            time.sleep(0.2)
            control.should_save = True
            preemption.slow_down(delay)

    def is_replaced():
        with contextlib.suppress(FileNotFoundError):
            return len(read_json(first)["nonces"]) > 1

    def die():
        wait_for(lambda: list(first.parent.parent.glob("*.again-*")) if delay else is_replaced())
        os.kill(os.getpid(), signal.SIGKILL)

    hfsavefix.apply(mirror=mirror)
    trainer = moves.build(setup, base, save_strategy="steps", save_steps=4, save_total_limit=1, max_steps=8)
    trainer.add_callback(Twice())
    for step in (4, 5, 6):  # an upload begins only between two steps
        trainer.add_callback(scripts.AtStep(step, lambda: time.sleep(0.5)))
    trainer.add_callback(scripts.AtStep(7, die))
    trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("delay", [30, 0], ids=["killed in it", "finished"])
@IN_A_FOLDER
def test_a_second_write_of_the_only_checkpoint_never_leaves_the_mirror_without_one(lab, store, delay):
    assert lab.start(written_twice, SINGLE, delay=delay, **store.options).codes == [-signal.SIGKILL]
    assert hfsavefix.check(Path(store.root, "checkpoint-4")).ok
    wipe(lab)
    assert lab.run(script, SINGLE, save_total_limit=1, **store.options).results == [[5, 6, 7, 8]]
    assert store.names("checkpoint-*") == ["checkpoint-8"]


def in_phases(setup, base, mirror, env):
    class WithAHead(transformers.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir or self.args.output_dir, "head.bin").write_text("head")

    hfsavefix.apply(auto_resume=True, mirror=mirror)
    for fold in (fold for fold in range(3) if not Path(f"fold{fold}/model/config.json").exists()):
        trainer = moves.build(setup, base, trainer_class=WithAHead, output_dir=f"fold{fold}/model", max_steps=2)
        trainer.add_callback(scripts.AtStep(1, lambda fold=fold: fold == 2 and os.kill(os.getpid(), signal.SIGTERM)))
        trainer.train()
        trainer.save_model()
        transformers.GenerationConfig(max_new_tokens=fold + 1).save_pretrained(trainer.args.output_dir)


@pytest.mark.slow
@IN_A_FOLDER
def test_each_phase_has_its_place_with_all_that_it_saves_even_if_earlier_ones_are_skipped(lab, store):
    assert lab.start(in_phases, SINGLE, **store.options).codes == [143]
    lab.run(in_phases, SINGLE, **store.options)
    for fold, place in enumerate(Path(store.root, name) for name in ("", "fold1/model", "fold2/model")):
        assert (place / "head.bin").exists()
        assert read_json(place / "generation_config.json")["max_new_tokens"] == fold + 1


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 47), reason="needs save_strategy='best'")
@IN_A_FOLDER
def test_the_last_checkpoint_is_mirrored_though_it_is_not_the_best(lab, store):
    settings = {**store.options, **BEST, "save_strategy": "best", "save_total_limit": 1}
    lab.run(script, SINGLE, **settings)
    wipe(lab)
    assert lab.run(script, SINGLE, **settings).results == [[]]


@pytest.mark.slow
@IN_A_FOLDER
def test_a_run_that_dies_before_its_first_checkpoint_leaves_output_dir_empty(lab, store):
    lab.start(script, SINGLE, events=[[1, "kill", 0]], **store.options)
    assert not list(lab.folder.glob("run/*"))


def refused(setup, base, mirror, env):
    preemption.be_impatient()
    os.environ.update(env)
    hfsavefix.apply(mirror=mirror)
    trainer = moves.build(setup, base)
    with pytest.raises(hfsavefix.SaveError) as caught:
        trainer.train()
    assert trainer.state.global_step == 0
    chain, error = [], caught.value
    while error:
        chain.append(str(error))
        error = error.__cause__ or error.__context__
    return " ".join(chain)


@pytest.mark.slow
def test_a_missing_driver_and_a_mirror_that_cannot_be_written_are_named_before_training(lab):
    (lab.folder / "a file").touch()
    causes = {"oci://bucket/run": "ocifs", "a file/run": "cannot use the mirror", "run/copy": "inside output_dir"}
    for mirror, cause in causes.items():
        assert all(cause in message for message in lab.run(refused, Setup("ddp"), mirror=mirror, env={}).results)


@pytest.mark.slow
@IN_A_BUCKET
def test_credentials_appear_nowhere(lab, store):
    wrong = {**store.env, "AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    runs = [lab.run(refused, SINGLE, mirror=store.url, env=wrong)]
    runs += [lab.run(refused, SINGLE, mirror="nothing://me:wrong-secret@place/run?token=wrong-secret", env={})]
    runs += [lab.run(script, SINGLE, **store.options)]
    assert "cannot use the mirror" in runs[0].results[0]
    texts = [str(each) for run in runs for each in (*run.logs, *run.results)]
    texts += [path.read_text() for path in store.download(lab.folder / "downloaded").rglob("*.json")]
    assert not any(secret in text for text in texts for secret in ("wrong-secret", stores.SECRET, stores.KEY))
