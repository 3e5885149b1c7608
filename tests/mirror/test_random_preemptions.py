"""One command is started again and again, on other machines each time, while things befall the mirror.

`HFSAVEFIX_PREEMPTIONS=50` runs so many seeds on each backend.
"""

import random
import signal

import pytest
from support import SINGLE, preemption, seeds, stores
from support.preemption import RECORD, assert_ends_right, error_in, script, wipe

from hfsavefix.selftest.setups import Setup

BACKENDS = ("ddp", "fsdp2", "zero3")


def committed(store):
    return sorted(name.partition("/")[0] for name in store.contents() if name.endswith(f"/{RECORD}"))


def intrude(lab, store, draw):
    """Starts another experiment, or the same one from step 0, on a new machine. The mirror must not change."""
    before = store.contents()
    other = draw.choice([{"learning_rate": 0.02}, {"seed": 1}, {"auto_resume": False}])
    message = error_in(lab.start(script, SINGLE, save_total_limit=1, **other, **store.options))
    assert "another experiment" in message or "starts at step 0" in message or "no complete" in message, message
    assert store.contents() == before
    wipe(lab)


def damage(store, draw):
    """Damages the last checkpoint, and returns the files as they were."""
    last, contents = committed(store)[-1], store.contents()
    largest = max((name for name in contents if name.startswith(f"{last}/")), key=lambda name: len(contents[name]))
    name, action = draw.choice(
        [
            (largest, store.zero_a_block),
            (largest, store.remove),
            (f"{last}/{RECORD}", store.remove),
            (f"{last}/{RECORD}", lambda name: store.write(name, b"{")),
        ]
    )
    action(name)
    print(f"damaged {name}")
    return {name: contents[name]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "seed"),
    [(name, seed) for number, name in enumerate(BACKENDS) for seed in seeds("HFSAVEFIX_PREEMPTIONS", [number])],
)
def test_one_command_is_repeated_until_the_run_ends(request, lab, backend, seed):
    draw = random.Random(f"{backend} {seed}")
    store = stores.Bucket(request.getfixturevalue("minio")) if seed % 3 == 0 else stores.Folder(lab.folder)
    limit, interval = draw.choice([1, 1, 2, None]), draw.choice([1, 2, 3])
    settings = {**store.options, "save_total_limit": limit, "save_steps": interval, "separate_disks": True}
    starts, refusals, undamaged = 0, 0, {}
    while True:
        ranks = draw.choice([2, 2, 3, 4])
        per_node = draw.choice([None, 1, 2] if ranks % 2 == 0 else [None, 1])
        step, delay = draw.randint(1, preemption.STEPS), draw.choice([0, 0, 0.03])
        signals = [[step, draw.choice(["term", "usr1"]), draw.randrange(ranks)], [step, "kill", draw.random() * 0.8]]
        events = draw.choice([signals[:1], signals[1:], signals]) if starts < 4 else []
        place = {"delay": delay, "events": events, "flaky": draw.choice([0, 0, 0.1])}
        had_checkpoints = bool(committed(store) or undamaged)
        run = lab.start(script, Setup(backend, ranks, per_node), **place, **settings)
        print(f"{ranks} ranks, {per_node} on each node, {place}: {run.codes}")
        starts += 1
        assert starts < 12 and not (had_checkpoints and "starts afresh" in run.logs[0]), run.logs[0]
        if set(run.codes) == {0}:
            break
        if set(run.codes) == {1}:  # the remedy is to put the file back or, with nothing mirrored, to start again
            assert "no complete checkpoint" in error_in(run) and (undamaged or not committed(store)), run.logs[0]
            for name, content in undamaged.items():
                store.write(name, content)
            refusals, undamaged = refusals + 1, {}
            wipe(lab, "node-*")
            continue
        assert -signal.SIGKILL in run.codes or set(run.codes) in ({143}, {138}), run.checked()
        wipe(lab, draw.choice(["node-*", "node-*", "node-0", "node-1", "nothing"]))
        mishap = draw.choice([None, None, "intruder", "damage"]) if committed(store) and not undamaged else None
        if mishap == "intruder":
            intrude(lab, store, draw)
        elif mishap == "damage":
            undamaged = damage(store, draw)
    assert_ends_right(lab, Setup(backend), store)
    last = f"checkpoint-{preemption.STEPS}"  # a disk that is gone may have had a part of it
    assert last in committed(store) or f"{last} has no record, or is missing files" in run.logs[0]
    print(f"verdict: {backend}: right, after {refusals} refusals")
