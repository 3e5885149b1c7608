"""Stopped after any filesystem operation, a save leaves the old model or the new one, whole, or none that loads."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import SINGLE, snapshot

import hfsavefix
from hfsavefix.errors import SaveError
from hfsavefix.storage import aside, liveness, publish, staging
from hfsavefix.storage.staging import Stage

NAMES = [f"layer{number}.weight" for number in range(6)]
LAYOUTS = ("single", "2 shards", "3 shards", "bin", "2 bin shards", "adapter")
RANK = {"adapter": 0, "single": 1, "2 shards": 2, "3 shards": 2, "bin": 3, "2 bin shards": 4}  # in the loader's order
USERS_FILES = {"notes.txt": "mine", "checkpoint-1/model.safetensors": "a checkpoint", "model.fp16.safetensors": "mine"}


def write(folder, layout, value):
    folder.mkdir(exist_ok=True)
    state = {name: torch.full((2,), float(value)) for name in NAMES}
    if layout == "adapter":
        safetensors.torch.save_file(state, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text("{}")
        return
    (folder / "config.json").write_text("{}")
    stem, suffix, save = (
        ("pytorch_model", "bin", torch.save)
        if "bin" in layout
        else ("model", "safetensors", safetensors.torch.save_file)
    )
    if "shards" not in layout:
        save(state, folder / f"{stem}.{suffix}")
        return
    count = int(layout[0])
    files = {name: f"{stem}-{index % count + 1:05d}-of-{count:05d}.{suffix}" for index, name in enumerate(NAMES)}
    for file in set(files.values()):
        save({name: state[name] for name in NAMES if files[name] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))


def loaded_values(folder):
    """As from_pretrained chooses files. `test_transformers_agrees` holds this to the real thing."""
    order = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    if (folder / "adapter_config.json").exists():
        order = ["adapter_model.safetensors"]
    entry = next((folder / name for name in order if (folder / name).exists()), None)
    if entry is None:
        return None
    files = set(json.loads(entry.read_text())["weight_map"].values()) if entry.suffix == ".json" else [entry.name]
    state = {}
    for file in files:
        is_bin = file.endswith(".bin")
        state |= torch.load(folder / file, weights_only=True) if is_bin else safetensors.torch.load_file(folder / file)
    assert sorted(state) == NAMES
    return {int(tensor[0]) for tensor in state.values()}


def save(folder, fill):
    with Stage(folder) as stage:
        fill(stage.path)
        publish.seal(stage, {}, step=1)
        publish.publish(stage)


def states_during(action, folder, copies, monkeypatch, hard_links):
    """A copy of the folder after each operation of `action`: what a kill at that moment would leave."""
    states, busy = [], []

    def observed(operation):
        def run(*args, **kwargs):
            result = operation(*args, **kwargs)
            if not busy:
                busy.append(True)
                states.append(shutil.copytree(folder, copies / str(len(states))))
                busy.clear()
            return result

        return run

    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "no hard links here")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        if not hard_links:
            patch.setattr(os, "link", refuse)
        for name in ("replace", "unlink", "link", "rmdir"):
            patch.setattr(os, name, observed(getattr(os, name)))
        patch.setattr(shutil, "copyfile", observed(shutil.copyfile))
        action()
    return states


@pytest.mark.slow
@pytest.mark.parametrize("hard_links", [True, False], ids=["links", "copies"])
@pytest.mark.parametrize(("old", "new"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_every_state_is_wholly_old_or_wholly_new(tmp_path, monkeypatch, old, new, hard_links):
    folder = tmp_path / "model"
    write(folder, old, 1)
    for name, text in USERS_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

    states = states_during(
        lambda: save(folder, lambda stage: write(stage, new, 2)), folder, tmp_path, monkeypatch, hard_links
    )
    seen = [loaded_values(state) for state in states]
    if (old == "adapter") != (new == "adapter"):  # then more changes than the weights
        seen = list(filter(None, seen))
    assert all(values in ({1}, {2}) for values in seen)
    assert seen[-1] == {2} and seen == sorted(seen, key=min)

    write(tmp_path / "clean", new, 2)
    expected = {*snapshot(tmp_path / "clean"), *USERS_FILES, "hfsavefix.json"}
    write(tmp_path / "old", old, 1)
    olds = set(snapshot(tmp_path / "old"))
    if RANK[old] < RANK[new]:  # the loader would take it
        expected |= {f"{aside.NAME}/{name}" for name in olds}
    elif new == "adapter" or ("bin" in old) != ("bin" in new):
        expected |= olds
    else:  # stock deletes the shards of its own format
        expected |= {name for name in olds if "-of-" not in name}
    assert {name if hard_links else name.replace("-alt1", "") for name in snapshot(folder)} == expected
    assert all((folder / name).read_text() == text for name, text in USERS_FILES.items())

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for state in states:  # the next save spares the live model, then clears what the crash left
        before = loaded_values(state)
        with Stage(state):
            assert loaded_values(state) == before
        save(state, lambda stage: write(stage, "2 shards", 3))
        assert loaded_values(state) == {3}
        assert not staging.stages_in(state)
        assert len([*state.glob("model*-of-*"), *state.glob("adapter*")]) == 2


def load_every_state(setup, base, old, new):
    import transformers

    model = transformers.LlamaForCausalLM.from_pretrained(base)

    def write_real(folder, size, value):
        for parameter in model.parameters():
            parameter.data.fill_(value)
        model.save_pretrained(folder, max_shard_size=size)

    folder = Path("model")
    write_real(folder, old, 1)
    action = lambda: save(folder, lambda stage: write_real(stage, new, 2))  # noqa: E731
    seen = []
    for state in states_during(action, folder, Path("states"), pytest.MonkeyPatch(), hard_links=True):
        loaded = transformers.LlamaForCausalLM.from_pretrained(state)
        seen.append(torch.cat([parameter.flatten() for parameter in loaded.parameters()]).unique().tolist())
    return seen


@pytest.mark.parametrize(("old", "new"), [("1GB", "15KB"), ("15KB", "15KB"), ("15KB", "9KB"), ("15KB", "1GB")])
def test_transformers_agrees(lab, old, new):
    seen = lab.run(load_every_state, SINGLE, old=old, new=new).results[0]
    assert all(values in ([1], [2]) for values in seen) and seen[-1] == [2]


def test_nested_folders_are_never_of_different_saves(tmp_path, monkeypatch):
    def write_nested(folder, value):
        for level, layout in ((folder, "2 shards"), (folder / "second", "adapter"), (folder / "2_Dense", "single")):
            write(level, layout, value)

    folder, gaps = tmp_path / "model", 0
    write_nested(folder, 1)
    action = lambda: save(folder, lambda stage: write_nested(stage, 2))  # noqa: E731
    for state in states_during(action, folder, tmp_path, monkeypatch, hard_links=True):
        levels = [loaded_values(state / level) for level in ("", "second", "2_Dense")]
        assert len(set().union(*filter(None, levels))) <= 1
        if None in levels:
            gaps += 1
            assert levels[0] is None and "interrupted-save" in [each.code for each in hfsavefix.check(state).problems]
    assert gaps and levels == [{2}] * 3


def test_files_are_synced_before_any_is_published(tmp_path, monkeypatch):
    synced, fsync, replace = set(), os.fsync, os.replace

    def checked_replace(source, target):
        assert os.stat(source).st_ino in synced
        replace(source, target)

    write(tmp_path, "2 shards", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor)))
    monkeypatch.setattr(os, "replace", checked_replace)
    save(tmp_path, lambda stage: write(stage, "2 shards", 2))
    assert loaded_values(tmp_path) == {2}


def test_a_failed_publish_keeps_the_stage_that_is_now_the_model(tmp_path, monkeypatch):
    replace = os.replace

    def full(source, target):
        if "-of-" in os.path.basename(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    write(tmp_path, "2 shards", 1)
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(SaveError, match=r"Keep .*_stage"):
        save(tmp_path, lambda stage: write(stage, "2 shards", 2))
    assert loaded_values(tmp_path) == {2}


def test_a_running_saves_stage_is_not_swept(tmp_path):
    with Stage(tmp_path) as running:
        save(tmp_path, lambda stage: write(stage, "single", 1))
        assert running.path.exists()


def age(path, seconds):
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - seconds,) * 2)


def die_while_publishing(folder, monkeypatch, host, holds_the_lock=True):
    """What a pod leaves that is killed with its stage sealed."""
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: host)
        with Stage(folder) as stage:
            write(stage.path, "single", 1)
            publish.seal(stage, {}, step=9)
            stage.keep = True
    if holds_the_lock:
        (folder / staging.LOCK).write_text(stage.root.name)
    return stage.root


def test_a_lock_that_is_no_longer_refreshed_is_dead(tmp_path, monkeypatch):
    theirs = die_while_publishing(tmp_path, monkeypatch, "another pod")
    age(tmp_path, liveness.DEAD_AFTER_SECONDS - 1)
    with Stage(tmp_path) as stage:
        assert not stage._take(tmp_path / staging.LOCK) and (tmp_path / staging.LOCK).exists()
    save(tmp_path, lambda stage: write(stage, "single", 2))
    assert loaded_values(tmp_path) == {2} and not theirs.exists() and not (tmp_path / staging.LOCK).exists()


def test_a_stage_that_may_be_alive_is_spared_but_does_not_count_against_a_later_save(tmp_path, monkeypatch):
    theirs = die_while_publishing(tmp_path, monkeypatch, "another pod", holds_the_lock=False)
    assert "interrupted-save" in [problem.code for problem in hfsavefix.check(tmp_path).problems]
    save(tmp_path, lambda stage: write(stage, "single", 2))
    assert theirs.exists()
    assert "interrupted-save" not in [problem.code for problem in hfsavefix.check(tmp_path).problems]
    age(theirs, liveness.DEAD_AFTER_SECONDS + 5)
    save(tmp_path, lambda stage: write(stage, "single", 3))
    assert not theirs.exists()


def test_a_live_owner_keeps_its_stage_and_lock_where_locks_do_not_reach(tmp_path, monkeypatch):
    """As between two containers with one host name, in which process ids mean nothing."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(liveness, "DEAD_AFTER_SECONDS", 1.0)
    with Stage(tmp_path) as running, running.lock():
        time.sleep(1.5)
        with Stage(tmp_path) as other:
            assert not other._take(tmp_path / staging.LOCK)
        assert running.path.exists() and (tmp_path / staging.LOCK).read_text() == running.root.name


@pytest.mark.parametrize(("old", "new"), [("single", "single"), ("single", "2 shards"), ("2 shards", "2 shards")])
def test_a_replaced_file_keeps_its_mode(tmp_path, old, new):
    def fill(stage):
        assert stage.parent.stat().st_mode & 0o077 == 0  # nor can others read it on the way
        write(stage, new, 2)

    save(tmp_path, lambda stage: write(stage, old, 1))
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    save(tmp_path, fill)
    assert {path.stat().st_mode & 0o777 for path in staging.files_in(tmp_path)} == {0o600}


@pytest.mark.parametrize(("old", "new"), [("single", "2 shards"), ("single", "bin"), ("2 shards", "bin")])
def test_weights_that_the_loader_prefers_are_moved_aside(tmp_path, old, new):
    write(tmp_path, old, 1)
    before = snapshot(tmp_path)
    save(tmp_path, lambda stage: write(stage, new, 2))
    assert loaded_values(tmp_path) == {2} and snapshot(tmp_path / aside.NAME) == before


@pytest.mark.parametrize("old", ["bin", "2 bin shards"])
def test_weights_that_the_loader_would_not_take_stay_and_never_load_with_the_new_config(tmp_path, monkeypatch, old):
    def fill(stage):
        write(stage, "single", 2)
        (stage / "config.json").write_text('{"new": true}')

    folder = tmp_path / "model"
    write(folder, old, 1)
    weights = {name: digest for name, digest in snapshot(folder).items() if name != "config.json"}
    for state in states_during(lambda: save(folder, fill), folder, tmp_path, monkeypatch, hard_links=True):
        assert loaded_values(state) in (None, {2} if "new" in (state / "config.json").read_text() else {1})
        assert set(weights.values()) <= set(snapshot(state).values())
    assert weights.items() <= snapshot(folder).items() and not (folder / aside.NAME).exists()


def test_an_outranked_index_is_deleted_only_if_it_is_ours(tmp_path):
    write(tmp_path / "theirs", "2 shards", 1)
    save(tmp_path / "ours", lambda stage: write(stage, "2 shards", 1))
    for name in ("theirs", "ours"):
        save(tmp_path / name, lambda stage: write(stage, "single", 2))
        assert not list((tmp_path / name).glob("*-of-*"))  # as on stock
        assert (tmp_path / name / "model.safetensors.index.json").exists() == (name == "theirs")
