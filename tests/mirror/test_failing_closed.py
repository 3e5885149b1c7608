"""Whatever is wrong with the mirror, a run takes an older checkpoint or raises, and nobody's files are lost."""

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support import SINGLE, moves, preemption, read_json, snapshot, stores
from support.preemption import RECORD, assert_ends_right, error_in, script, wipe
from support.proxy import Proxy

import hfsavefix
from hfsavefix.mirror import secrets
from hfsavefix.mirror import store as all_stores
from hfsavefix.mirror.store import Store, StoreError
from hfsavefix.selftest.setups import Setup

TWO_NODES = Setup("ddp", ranks_per_node=1)


@pytest.fixture
def stopped(lab):
    """A mirror with the checkpoints of steps 2 and 4, and no disk."""
    store = stores.Folder(lab.folder)
    assert lab.start(script, SINGLE, events=[[4, "term", 0]], **store.options).codes == [143]
    wipe(lab)
    return store


def mix_with_another_jobs(store, step):
    store.write(f"checkpoint-{step}/optimizer.pt", store.read(f"checkpoint-{6 - step}/optimizer.pt"))


DAMAGE = {
    "is missing optimizer.pt": lambda store, step: store.remove(f"checkpoint-{step}/optimizer.pt"),
    f"is missing {RECORD}": lambda store, step: store.remove(f"checkpoint-{step}/{RECORD}"),
    "has an unreadable": lambda store, step: store.write(f"checkpoint-{step}/{RECORD}", b"\0" * 100),
    "checksum for model.safetensors": lambda store, step: store.zero_a_block(f"checkpoint-{step}/model.safetensors"),
    "checksum for optimizer.pt": mix_with_another_jobs,
}


@pytest.mark.slow
def test_a_damaged_checkpoint_is_skipped_and_with_no_other_the_start_raises(lab, stopped):
    whole = shutil.copytree(stopped.root, lab.folder / "whole")
    for cause, damage in DAMAGE.items():
        wipe(lab, "mirror")
        shutil.copytree(whole, stopped.root)
        damage(stopped, 4)
        older = shutil.move(Path(stopped.root, "checkpoint-2"), lab.folder / "older")
        before = stopped.contents()
        assert cause in error_in(lab.start(script, SINGLE, save_total_limit=1, **stopped.options))
        assert stopped.contents() == before
        shutil.move(older, Path(stopped.root, "checkpoint-2"))
        run = lab.run(script, SINGLE, **stopped.options)
        assert run.results == [[3, 4, 5, 6, 7, 8]] and cause in run.logs[0]
        wipe(lab)
    assert_ends_right(lab, SINGLE, stopped)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_though_one_disk_has_kept_its_part_of_it(lab):
    store = stores.Folder(lab.folder)
    settings = {**store.options, "separate_disks": True}
    assert lab.start(script, TWO_NODES, events=[[1, "term", 0]], **settings).codes == [143, 143]
    wipe(lab, "node-0")
    store.zero_a_block("checkpoint-1/optimizer.pt")
    assert "wrong checksum for optimizer.pt" in error_in(lab.start(script, TWO_NODES, **settings))


def with_a_failing_driver(setup, base, method, path, **settings):
    preemption.make_the_driver_fail(lambda *call: call[0] == method and call[1].endswith(path))
    return script(setup, base, **settings)


@pytest.mark.slow
def test_each_call_is_retried_and_what_a_fetch_has_got_is_kept(lab, stopped):
    for method, path in (("ls", "checkpoint-4"), ("cat_file", RECORD), ("get_file", "trainer_state.json")):
        failing = {"method": method, "path": path, **stopped.options}
        assert "cannot use the mirror" in error_in(lab.start(with_a_failing_driver, SINGLE, **failing))
    fetched = (lab.folder / "run/checkpoint-4/optimizer.pt").stat().st_ino
    assert lab.run(script, SINGLE, flaky=0.5, **stopped.options).results == [[5, 6, 7, 8]]
    assert (lab.folder / "run/checkpoint-4/optimizer.pt").stat().st_ino == fetched
    assert_ends_right(lab, SINGLE, stopped)


@pytest.mark.slow
def test_checkpoints_without_a_record_and_edits_by_hand_are_kept(lab, stopped):
    lab.run(moves.leg, SINGLE, fixed=False, output_dir="stock", seed=1, save_strategy="steps", save_steps=2)
    stocks = {step: snapshot(lab.folder / f"stock/checkpoint-{step}") for step in (2, 4)}
    wipe(lab, "mirror/checkpoint-2")
    shutil.copytree(lab.folder / "stock/checkpoint-2", lab.folder / "mirror/checkpoint-2")
    shutil.copytree(lab.folder / "stock/checkpoint-4", lab.folder / "run/checkpoint-4")
    assert lab.start(script, SINGLE, events=[[5, "term", 0]], **stopped.options).codes == [143]
    assert snapshot(lab.folder / "run/_replaced-hfsavefix/checkpoint-4") == stocks[4]

    schedule = lab.folder / "run/checkpoint-5/scheduler.pt"
    torch.save({**torch.load(schedule, weights_only=True), "note": "edited" * 100}, schedule)
    edited = schedule.read_bytes()
    assert lab.run(script, SINGLE, **stopped.options).results == [[6, 7, 8]]
    assert schedule.read_bytes() == edited
    assert lab.run(script, SINGLE, max_steps=9, save_total_limit=1, **stopped.options).results == [[9]]
    assert stopped.names("checkpoint-*") == ["checkpoint-2", "checkpoint-9"]
    assert snapshot(lab.folder / "mirror/checkpoint-2") == stocks[2]


@pytest.mark.slow
def test_stocks_checkpoint_in_the_mirror_resumes(lab):
    store, settings = stores.Folder(lab.folder), {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    lab.run(moves.leg, SINGLE, fixed=False, output_dir="mirror", until=4, **settings)
    assert lab.run(script, SINGLE, **store.options).results == [[5, 6, 7, 8]]
    assert_ends_right(lab, SINGLE, store)


@pytest.mark.slow
def test_a_mirror_in_the_layout_of_release_0_3_resumes_and_is_rotated(lab, stopped):
    for path in Path(stopped.root).glob(f"*/{RECORD}"):
        newer = ("experiment", "output_dir", "is_first", "outcome", "checksums")
        path.write_text(json.dumps({key: value for key, value in read_json(path).items() if key not in newer}))
    for path in Path(stopped.root).glob("*/_uploaded-*"):
        path.write_text(json.dumps({"files": read_json(path)["files"], "done": True}))
    os.rename(f"{stopped.root}/checkpoint-4", f"{stopped.root}/checkpoint-4.again-0a")
    assert lab.run(script, SINGLE, save_total_limit=1, **stopped.options).results == [[5, 6, 7, 8]]
    assert stopped.names("checkpoint-*") == ["checkpoint-8"]
    assert_ends_right(lab, SINGLE, stopped)


@pytest.mark.slow
def test_a_run_that_goes_back_to_an_earlier_checkpoint_replaces_the_later_ones(lab, stopped):
    assert lab.start(script, SINGLE, events=[[6, "term", 0]], **stopped.options).codes == [143]
    wipe(lab)
    before = read_json(lab.folder / "mirror/checkpoint-6" / RECORD)["run"]["start"]
    assert lab.run(script, SINGLE, resume="run/checkpoint-2", timeout=30, **stopped.options).results[0][0] == 3
    assert stopped.names("checkpoint-*") == [f"checkpoint-{step}" for step in (2, 4, 6, 8)]
    assert read_json(lab.folder / "mirror/checkpoint-6" / RECORD)["run"]["start"] > before


def signalled_in_the_last_upload(setup, base):
    put = Store.put
    Store.put = lambda *arguments: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(0.1) or put(*arguments)
    script(setup, base, mirror="mirror", max_steps=1)


@pytest.mark.slow
def test_a_signal_waits_for_the_last_upload(lab):
    assert lab.start(signalled_in_the_last_upload, SINGLE).codes == [143]
    assert (lab.folder / "mirror/checkpoint-1" / RECORD).exists()


def count_reads(setup, base, steps, mirror):
    calls = []
    preemption.make_the_driver_fail(lambda method, path: calls.append((method, path)))
    preemption.slow_down(0.03)
    hfsavefix.apply(mirror=mirror)
    moves.build(setup, base, output_dir=f"run-{steps}", max_steps=steps, save_strategy="steps", save_steps=1).train()
    order = [int(Path(path).parent.name.partition("-")[2]) for _, path in calls if RECORD in Path(path).name]
    return sum(method in ("ls", "cat_file") for method, _ in calls), list(dict.fromkeys(order))


@pytest.mark.slow
def test_every_kept_checkpoint_arrives_the_newest_first_and_reads_grow_linearly(lab):
    (few, _), (many, order) = (lab.run(count_reads, SINGLE, steps=n, mirror=f"m{n}").results[0] for n in (4, 16))
    assert many <= 4 * few and sorted(order) == list(range(1, 17))
    assert order[order.index(16) :] == sorted(order[order.index(16) :], reverse=True) and order[-1] != 16


def lose_one_nodes_store(setup, base, mirror):
    preemption.be_impatient()
    is_lost = os.environ["HFSAVEFIX_RANK"] == "1"
    preemption.make_the_driver_fail(lambda method, _: is_lost and method == "put_file")
    hfsavefix.apply(auto_resume=True, mirror=mirror)
    trainer = moves.build(setup, base, max_steps=2)
    trainer.train()
    trainer.save_model()


@pytest.mark.slow
def test_a_node_that_cannot_upload_does_not_hold_up_the_final_save(lab):
    run = lab.run(lose_one_nodes_store, TWO_NODES, mirror="mirror", timeout=40)
    assert "is missing checkpoint-2 (ConnectionResetError" in run.logs[0]
    assert hfsavefix.check(lab.folder / "mirror", deep=True).ok and not list(lab.folder.glob(f"mirror/*/{RECORD}"))


def evaluate_after_a_save(setup, base, mirror):
    from hfsavefix.mirror.store import Store

    put = Store.put
    Store.put = lambda *arguments: preemption.wait_for(Path("evaluated").exists, 20) or put(*arguments)
    hfsavefix.apply(mirror=mirror)
    trainer = moves.build(setup, base, max_steps=1)
    trainer.train()
    trainer.save_model()
    trainer.evaluate(trainer.train_dataset)
    Path("evaluated").touch()


@pytest.mark.slow
def test_under_ddp_no_rank_waits_in_a_collective_for_an_upload(lab):
    assert "could not copy" not in lab.run(evaluate_after_a_save, Setup("ddp"), mirror="mirror").logs[0]
    assert hfsavefix.check(lab.folder / "mirror", deep=True).ok


@pytest.mark.slow
def test_a_large_file_survives_dropped_connections_in_both_directions(minio, tmp_path, monkeypatch):
    monkeypatch.setattr(all_stores, "PAUSES", (0, 0, 0))
    with contextlib.closing(Proxy(minio)) as proxy:
        bucket, content = stores.Bucket(proxy), os.urandom(16 * 2**20)
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        type(bucket.fs).clear_instance_cache()  # a cached client has another endpoint
        store = Store(bucket.url)
        (tmp_path / "sent").write_bytes(content)
        proxy.drop_after(2**20, 9 * 2**20)
        store.put(tmp_path / "sent", "large")
        proxy.drop_after(2**20, 9 * 2**20)
        store.get("large", tmp_path / "fetched", len(content))
        type(bucket.fs).clear_instance_cache()
    assert proxy.dropped == 4 and (tmp_path / "fetched").read_bytes() == content


class AbsentNotFoundError(Exception):
    pass


class LikeTheHub(MemoryFileSystem):
    """Keeps its listings until it is told to drop them, and has an error of its own for an absent file."""

    protocol = "hublike"

    def __init__(self, **_):
        super().__init__()
        self.store, self.pseudo_dirs, self.listings = {}, [""], {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hublike://"))

    def ls(self, path, detail=True, **_):
        if path not in self.listings:
            self.listings[path] = super().ls(path, detail=True)
        return self.listings[path]

    def invalidate_cache(self, path=None):
        self.listings.clear()

    def rm_file(self, path):
        if self.store.pop(path, None) is None:
            raise AbsentNotFoundError(path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({}, None),
        ({"invalidate_cache": lambda *_: None}, "does not list a file"),
        ({"rm_file": lambda *_: None}, "still lists a file"),
        ({"cat_file": lambda *_: b""}, "does not give back a file"),
    ],
)
def test_a_driver_that_cannot_serve_is_refused(monkeypatch, fault, message):
    monkeypatch.setattr(all_stores, "PAUSES", (0,))
    fsspec.register_implementation(
        "hublike", type("Driver", (LikeTheHub,), {"cachable": False, **fault}), clobber=True
    )
    store = Store("hublike://run")
    store.write("notes.json", {})
    if message is None:
        assert store.proven_contents().sizes == {"notes.json": 2}
    else:
        with pytest.raises(StoreError, match=message):
            store.proven_contents()


@pytest.mark.parametrize(
    "password", ["hunter2/swordfish", "Hunter2@swordfish", "hunter2%2Fswordfish", "hunter2?sword"]
)
def test_no_part_of_a_password_is_shown(password):
    url = f"nothing://me:{password}@place/run?signature=abcdef"
    with pytest.raises(StoreError) as caught:
        Store(url)
    shown = f"{caught.value} {secrets.shown(url)} {secrets.hidden_in(f'no port hunter2 in {url}', url)}".lower()
    assert "place/run" in shown and not any(part in shown for part in ("hunter2", "sword", "abcdef"))
    assert secrets.shown("hf://me/model@main/run") == "hf://me/model@main/run"


@pytest.mark.slow
def test_a_last_checkpoint_that_has_lost_a_disk_is_not_mirrored_but_the_final_model_is(lab):
    store = stores.Folder(lab.folder)
    lab.run(script, Setup("ddp", 3, 1), separate_disks=True, save_total_limit=1)
    run = lab.run(script, Setup("ddp"), separate_disks=True, save_total_limit=1, **store.options)
    assert run.results == [[], []] and "checkpoint-8 has no record, or is missing files" in run.logs[0]
    assert_ends_right(lab, Setup("ddp"), store)
