"""Random histories of one run folder. Each start of the script is killed at a drawn file operation, or runs on."""

import dataclasses
import hashlib
import itertools
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import torch.distributed as dist
import transformers

import hfsavefix
from hfsavefix.selftest import resuming, scripts
from support.loops import Loop

FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
STEPS = {0: 6, 1: 4}  # by the run's seed. The second run is the shorter


@dataclasses.dataclass
class Start:
    run: int = 0
    resumes: bool = True
    limit: int | None = None
    writes_twice: bool = False
    diverges: bool = False  # at step 3
    kill: tuple[int, int, float] | None = None  # the rank, the step, and the share of a checkpoint's file operations


def digest_of(model):
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter)).detach().numpy())
    return digest.hexdigest()


class Killer:
    """Counts this rank's file operations in the run's folder, from the end of each step."""

    def __init__(self, setup, kill, operations):
        self.pids = [os.getpid()] * setup.ranks
        if setup.ranks > 1:
            dist.all_gather_object(self.pids, os.getpid())
        self.kill, self.operations, self.step, self.count, self.most = kill, operations, 0, 0, 0
        sys.addaudithook(self.hear)

    def at_step(self, step):
        self.step, self.count = step, 0

    def hear(self, event, arguments):
        if event in FILE_EVENTS and ("checkpoint" in str(arguments[0]) or event != "open"):
            self.count += 1
            self.most = max(self.most, self.count)
            rank, step, share = self.kill or (None, None, 0)
            if (rank, step) == (int(os.environ["HFSAVEFIX_RANK"]), self.step) and self.count > share * self.operations[
                rank
            ]:
                for pid in sorted(self.pids, key=lambda pid: pid == os.getpid()):
                    os.kill(pid, signal.SIGKILL)


def spoil(model):
    *_, last = model.parameters()
    getattr(last, "ds_tensor", getattr(last, "_local_tensor", last)).data.fill_(float("nan"))


def script(setup, base, is_a_loop, output, start, operations):
    """What each rank runs. It starts anew only if the folder has nothing that might serve."""
    start = Start(**start)
    hfsavefix.apply()
    killer = Killer(setup, start.kill, operations)
    try:
        model = (_loop if is_a_loop else _trainer)(setup, base, output, start, killer)
    except hfsavefix.SaveError as error:
        return {"refusal": str(error)}
    return {"weights": digest_of(model), "operations": killer.most}


def _trainer(setup, base, folder, start, killer):
    class Twice(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            for _ in range(1 + start.writes_twice):
                super()._save_checkpoint(*args, **kwargs)

    settings = {"max_steps": STEPS[start.run], "save_total_limit": start.limit, "seed": start.run}
    trainer = resuming.build(setup, base, trainer_class=Twice, output_dir=folder, **settings)
    for step in range(1, 7):
        trainer.add_callback(scripts.AtStep(step, lambda step=step: killer.at_step(step)))
    trainer.add_callback(scripts.AtStep(3, lambda: start.diverges and spoil(trainer.model)))
    try:
        trainer.train(start.resumes or None)
    except ValueError as error:
        if "No valid checkpoint" not in str(error) and "no complete checkpoint" not in str(error):
            raise
        trainer.train()
    return trainer.model


def _loop(setup, base, folder, start, killer):
    # Without a limit of 1, accelerate refuses the name of a checkpoint that is there.
    loop = Loop(setup, base, folder, 1, seed=start.run)
    if start.resumes and any(Path(folder).glob("checkpoints/*")):
        try:
            loop.accelerator.load_state()
        except ValueError as error:
            assert "no complete checkpoint" in str(error)
        except (FileNotFoundError, RuntimeError) as error:  # accelerate's own, for a file that a copy has dropped
            raise hfsavefix.SaveError(f"it is missing a file: {error}") from error

    def at_step(step):
        killer.at_step(step)
        if step == 3 and start.diverges:
            spoil(loop.model)
        if step % 2 == 0 and start.writes_twice:
            loop.accelerator.project_configuration.iteration = step
            loop.accelerator.save_state()

    try:
        loop.train(STEPS[start.run], at_step=at_step)
    except ValueError as error:  # as on stock, where another checkpoint has the name
        raise hfsavefix.SaveError(str(error)) from error
    return loop.model


class History:
    def __init__(self, lab, setup, is_a_loop, seed):
        self.lab, self.setup, self.is_a_loop, self.chance = lab, setup, is_a_loop, random.Random(seed)
        self.folder, self.run, self.events, self.users_files, self.has_dropped = "run", 0, [], {}, False
        self.log = ""

    def was_warned(self):
        """Returns whether a start went on, as stock does, from NaN weights or without a file that a copy dropped."""
        return "holds NaN weights" in self.log or (self.has_dropped and "may go on differently" in self.log)

    def start(self, start, folder=None, operations=None):
        arguments = {"output": folder or self.folder, "start": dataclasses.asdict(start), "operations": operations}
        ranks = self.lab.start(script, self.setup, is_a_loop=self.is_a_loop, **arguments)
        self.log += "".join(ranks.logs)
        return ranks

    def unbroken(self, run, cache={}):  # noqa: B006
        key = self.setup.backend, self.is_a_loop, run
        if key not in cache:
            cache[key] = self.start(Start(run, False, 1), f"unbroken-{run}").checked().results
        return cache[key]

    def checkpoints(self):
        root = self.lab.folder / self.folder
        return sorted([*root.glob("checkpoint-*"), *root.glob("checkpoints/checkpoint_*")])

    def play(self):
        """Returns the last start's results, which was not killed."""
        limit = self.chance.choice([1, 1, 2, None])
        for number in range(self.chance.randint(1, 3)):
            is_new = number > 0 and self.run == 0 and self.chance.random() < 0.3
            self.attempt(is_new, limit, resumes=number > 0 and not is_new)
            self.chance.choice([self.move, self.drop_a_file, self.add_a_file, self.add_a_file, list, list])()
        return self.start(Start(self.run, limit=limit)).checked().results

    def attempt(self, is_new, limit, resumes):
        chance, self.run = self.chance, self.run + is_new
        start = Start(self.run, resumes, limit, chance.random() < 0.4, chance.random() < 0.15)
        # A run that leaves no finished checkpoint leaves no sign that it was the later one.
        step = 4 if is_new or start.diverges else chance.choice([0, 2, 4, 4, 6][: 5 - self.run])
        start.kill = chance.randrange(self.setup.ranks), step, chance.random() * (1 + 1.5 * start.writes_twice)
        if step == 0:  # while it resumes
            start.kill = *start.kill[:2], start.kill[2] / 2
        ranks = self.start(start, operations=[each["operations"] for each in self.unbroken(0)])
        if -signal.SIGKILL not in ranks.codes:
            ranks.checked()
            if is_new and "refusal" in ranks.results[0]:
                self.run -= 1
        self.events.append(f"{start}: {'killed' if -signal.SIGKILL in ranks.codes else 'ended'}")
        if not limit and not self.is_a_loop:  # rotation deletes a checkpoint whole, as on stock
            self.add_a_file(self.checkpoints())

    def move(self):
        moved = f"{self.folder}-moved"
        if (self.lab.folder / self.folder).exists():
            shutil.copytree(self.lab.folder / self.folder, self.lab.folder / moved, copy_function=shutil.copyfile)
            shutil.rmtree(self.lab.folder / self.folder)
            self.folder = moved
            self.events.append("moved")

    def drop_a_file(self):
        files = sorted(path for folder in self.checkpoints() for path in folder.rglob("*") if path.is_file())
        files = [
            path
            for path in files
            if "mine" not in path.name and not path.name.startswith(("hfsavefix", "checkp", "."))
        ]
        if files:
            path, self.has_dropped = self.chance.choice(files), True
            path.unlink() if self.chance.random() < 0.7 else path.write_bytes(path.read_bytes()[:-9])
            self.events.append(f"a copy damaged {path.relative_to(self.lab.folder)}")

    def add_a_file(self, folders=None):
        root = self.lab.folder / self.folder
        for folder, name in itertools.product([root] if folders is None else folders, ["mine.safetensors"]):
            folder.mkdir(exist_ok=True)
            (folder / name).write_text("the user's")
            self.users_files[str((folder / name).relative_to(root))] = None

    def lost_files(self):
        return [name for name in self.users_files if not (self.lab.folder / self.folder / name).exists()]
