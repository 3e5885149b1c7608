"""Runs a drawn life on stock and with the shim, and allows no difference but the documented departures."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import numpy
import safetensors.torch
import torch

from support import TRANSFORMERS, read_json, snapshot
from support.one_process_programs import LOSSES, Start
from support.one_process_script import PREFIX
from support.two_rank_script import UMASK
from support.two_rank_verdicts import ADAPTER, ASIDE, INDEX, RECORDS, files_in, mode_of, own_bugs, write_as_shards

SCRIPT = "support.one_process_script"
TOLERANCE = 1e-4  # of reloaded logits, as a share of the largest
TIMES = ("_runtime", "_per_second", "_preparation_time")  # the ends of keys in Trainer's log
OVERSHOOTS = "trains past max_steps"

# The departures that one process can meet.
BASE_WEIGHTS = "an adapter also holds weights of the base"
MOVED_ASIDE = "a file that the loader would take is moved aside"
LATER_RUN = "the run that began later is the last"
LOST_FILE = "True raises for a checkpoint that has lost a file"
OTHER_BATCH = "another global batch raises"
NOTHING_RESTORED = "a load that restores nothing raises"


@dataclasses.dataclass
class Process:
    """How one start went."""

    start: Start
    report: dict
    log: str
    before: dict  # a snapshot of its output_dir
    latest: list  # the later run's last checkpoint, before and after
    resumed: str | None  # the checkpoint that it should resume from

    @property
    def ending(self):
        return f"{self.report['ending']} {self.report.get('message', '')}".strip()

    @property
    def has_returned(self):
        return self.report["ending"] == "returns"


@dataclasses.dataclass
class Outcome:
    root: Path  # the working directory
    processes: list[Process]  # up to the first that did not return


class Bench:
    """Runs one life's processes, and keeps the bases for all lives."""

    def __init__(self, lab, life):
        self.launcher, self.folder, self.life = lab.launcher, lab.folder, life
        self.base = lab.workspace / f"base-for-lives-{life.model}"
        if not self.base.exists():
            self.launcher.call(f"{SCRIPT}:write_base", lab.workspace, kind=life.model, where=self.base).checked()

    def run(self, side, starts=None):
        """Runs the life in a folder named after its side. Only the side "shim" has hfsavefix."""
        outcome, runs = Outcome(self.folder / side, []), {}
        for start in starts or self.life.starts:
            if start.name == "second":
                _meddle(self.life.meddling, outcome.root, runs)
            outcome.processes.append(self._start(start, outcome.root, {} if start.folder == "other" else runs))
            if not outcome.processes[-1].has_returned:
                break
        return outcome

    def _start(self, start, root, runs):
        """`runs` numbers the run that wrote each checkpoint, in the order in which they began."""
        folder = root / start.folder
        before, found = snapshot(folder), _checkpoints(folder)
        latest = _latest(folder, runs)
        resumed = f"{start.folder}/{found[0].name}" if start.resume == "the first path" else latest
        # Stock is told the later run's checkpoint, so that all that follows from this departure can be compared.
        is_told = root.name != "shim" and found and Path(latest).name != found[-1].name
        report = self.folder / f"{root.name}, {start.name}.json"
        run = self.launcher.call(
            f"{SCRIPT}:main",
            root,
            life=dataclasses.asdict(self.life),
            start=dataclasses.asdict(start),
            base=self.base,
            path=resumed if start.resume and ("path" in start.resume or is_told) else None,
            shim=root.name == "shim",
            report=report,
        )
        report = read_json(report) if report.exists() else {"ending": "hangs" if run.codes == [None] else "dies"}
        for training in report.get("trainings", []):
            runs.update(dict.fromkeys(training["checkpoints"], max(runs.values(), default=0) + 1))
        return Process(start, report, run.logs[0], before, [latest, _latest(folder, runs)], start.resume and resumed)

    def reload(self, outcome):
        """What the last start's saves answer, in a process that has not applied hfsavefix."""
        saves = {folder: save["kind"] for folder, save in outcome.processes[-1].report["saves"].items()}
        job = {"life": dataclasses.asdict(self.life), "base": self.base, "saves": saves}
        return self.launcher.call(f"{SCRIPT}:reload", outcome.root, **job).checked().results[0]

    def unbroken_steps(self):
        """The weights after each step of a run on stock that is never stopped."""
        (process,) = self.run("unbroken", [Start("first", self.life.second_steps)]).processes
        return process.report["trainings"][0]["steps"]


def _checkpoints(folder):
    return sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))


def _latest(folder, runs):
    found = sorted(_checkpoints(folder), key=lambda path: runs.get(path.name, 0))
    return f"{folder.name}/{found[-1].name}" if found else None


# What a person does between two starts.


def _meddle(meddling, root, runs):
    folder, last = root / "run", root / _latest(root / "run", runs)
    weights = next(iter(last.glob("*model.safetensors")), None)
    if meddling == "strips the weights":
        weights.unlink()
    elif meddling in ("strips optimizer.pt", "strips scheduler.pt", "strips rng_state.pth"):
        (last / meddling.split()[1]).unlink()
    elif meddling == "converts the weights to .bin":
        name = "pytorch_model.bin" if weights.stem == "model" else "adapter_model.bin"
        torch.save(safetensors.torch.load_file(weights), last / name)
        weights.unlink()
    elif meddling == "converts the weights to shards":
        write_as_shards(last)
    elif meddling == "renames the tensors":
        renamed = {f"{PREFIX}{name}.old": t for name, t in safetensors.torch.load(weights.read_bytes()).items()}
        weights.write_bytes(safetensors.torch.save(renamed, {"format": "pt"}))
    elif meddling == "clears the log in trainer_state.json":
        _edit_state(last, log_history=[])
    elif meddling == "corrects trainer_state.json for another batch":
        _edit_state(last, train_batch_size=4, global_step=1)
    elif meddling == "moves the folder":
        folder.rename(root / "moved")
    elif meddling == "copies the folder":
        shutil.copytree(folder, root / "moved")
    elif meddling == "copies in another try's checkpoint":
        other = _checkpoints(root / "other")[-1]
        shutil.copytree(other, folder / other.name)
        shutil.rmtree(root / "other")
        runs[other.name] = max(runs.values())  # neither run knows of the other, so the step decides
    elif meddling == "deletes the last checkpoint":
        shutil.rmtree(last)
    elif meddling == "adds notes to the checkpoints":
        for checkpoint in sorted(_checkpoints(folder), key=lambda path: path.stat().st_mtime):
            (checkpoint / "notes.txt").write_text("looks good")


def _edit_state(checkpoint, **changes):
    path = checkpoint / "trainer_state.json"
    path.write_text(json.dumps({**read_json(path), **changes}))


# The verdict.


def judge(bench, stock, ours):
    """The verdict, and our faults: what stands in the way of it."""
    harm = [*own_bugs(process.log for process in ours.processes), *_leftovers(ours)]
    verdict, faults = _verdict(bench, stock, ours)
    return verdict, faults + harm


def _verdict(bench, stock, ours):
    life, last = bench.life, ours.processes[-1]
    stock_wrongs = wrongs_in_training(life, stock)
    # The starts before either side goes astray are compared whatever follows.
    sound = min([*stock_wrongs, len(ours.processes) - (not last.has_returned)])
    comparison = Comparison(life, stock, ours)
    faults = [*comparison.of_processes(sound)]
    if not last.has_returned:
        return _verdict_on_error(bench, stock, ours, stock_wrongs, faults)

    our_wrongs = [*wrongs_in_training(life, ours).values()]
    saves_or_loads = life.override and not life.override.startswith("get_train_dataloader")
    if life.meddling == "renames the tensors" and saves_or_loads and our_wrongs == [*stock_wrongs.values()] != []:
        return "wrong as on stock: an override may load in its own way", faults
    if not stock_wrongs and faults and life.resumes_exactly and _steps(stock) != _steps(ours):
        unbroken = bench.unbroken_steps().items()
        if _steps(ours).items() <= unbroken and not _steps(stock).items() <= unbroken:
            return "mended", [*comparison.of_processes(sound - 1), *our_wrongs, *wrongs_in_saves(bench, ours)]
    if stock_wrongs:
        if life.resumes_exactly and not _steps(ours).items() <= bench.unbroken_steps().items():
            our_wrongs.append("the second start does not train as the unbroken run does")
        if stock.processes[-1].has_returned:  # which checkpoints are left depends on what went wrong
            faults += [line for line in comparison.of_names() if "/checkpoint-" not in line]
        return "mended", [*faults, *our_wrongs, *wrongs_in_saves(bench, ours)]

    faults += comparison.of_files()
    badly_saved = wrongs_in_saves(bench, stock)
    if badly_saved or comparison.departures:  # otherwise the same files give the same answers
        faults += wrongs_in_saves(bench, ours)
    if badly_saved:
        return "mended", faults
    return f"departure: {'; '.join(sorted(comparison.departures))}" if comparison.departures else "same", faults


def _verdict_on_error(bench, stock, ours, stock_wrongs, faults):
    last, number = ours.processes[-1], len(ours.processes) - 1
    is_refusal = last.report["ending"] == "raises SaveError"
    if is_refusal and (departure := _departure_that_raises(bench.life, last)):
        if snapshot(ours.root / last.start.folder) != last.before:
            faults.append("the folder has changed, though the resume was refused")
        if Path(last.resumed).name not in last.report["message"]:
            faults.append(f"the error does not name {last.resumed}: {last.ending}")
        return f"departure: {departure}", faults
    theirs = stock.processes[min(number, len(stock.processes) - 1)]
    if not theirs.has_returned and last.report["ending"].startswith("raises"):
        return "stock fails", faults
    # A finished run that is started again has nothing to be refused, though stock trains one more step.
    if is_refusal and any(at <= number and OVERSHOOTS not in wrong for at, wrong in stock_wrongs.items()):
        return "refused", faults
    has_trained = any("last_step" in training for training in last.report.get("trainings", []))
    if is_refusal and has_trained and stock.processes[-1].has_returned and wrongs_in_saves(bench, stock):
        return "refused", faults
    return "fails", [*faults, f"the {last.start.name} start {last.ending}"]


def _departure_that_raises(life, process):
    """The departure by which this start may refuse to resume, if there is one."""
    start, trainings = process.start, process.report["trainings"]
    if not process.resumed or len(trainings) != 1 or trainings[0]["steps"]:
        return None
    is_meddled_with = process.resumed == process.latest[0]
    if life.meddling in LOSSES and start.resume == "True":
        return LOST_FILE
    if life.meddling == "renames the tensors" and is_meddled_with:
        return NOTHING_RESTORED
    # Up to 4.57 stock takes the checkpoint's batch, and a script's own loader never reads the flag.
    flag_counts = TRANSFORMERS >= (5,) and life.override != "get_train_dataloader sets the batch"
    is_corrected = life.meddling == "corrects trainer_state.json for another batch" and is_meddled_with
    is_other = start.flags == "another accumulation" or (start.flags == "another batch" and flag_counts)
    has_steps_left = int(process.resumed.rpartition("-")[2]) < start.steps
    return OTHER_BATCH if is_other and has_steps_left and not is_corrected else None


def _steps(outcome):
    return outcome.processes[-1].report["trainings"][0]["steps"]


def _leftovers(ours):
    for path in sorted(ours.root.rglob("*hfsavefix*")):
        if path.name not in RECORDS and not path.name.startswith(ASIDE):
            yield f"{path.relative_to(ours.root)} is left behind"


# Whether a side is right, judged by itself.


def wrongs_in_training(life, outcome):
    """What first went wrong in each start that did not train as it was asked to, by the start's number."""
    found, written = {}, {}
    for number, process in enumerate(outcome.processes):
        problems = [process.ending]
        if process.has_returned:
            problems = [*_training_problems(life, process, outcome.root, written)]
        if problems:
            found[number] = f"the {process.start.name} start {problems[0]}"
    return found


def _training_problems(life, process, root, written):
    """Adds to `written`, which has the live weights at each write of a checkpoint, by its name."""
    for training, resumed in zip(process.report["trainings"], [process.resumed, None], strict=False):
        if resumed and not life.has_own_way and training["began_with"] not in written[Path(resumed).name]:
            yield f"does not restore the weights of {resumed}"
        for name, weights in training["checkpoints"].items():
            written.setdefault(name, set()).add(weights)
            if not weights:
                yield f"rotates out {name} as soon as it is written"
        if training.get("last_step", 0) > process.start.steps:
            yield OVERSHOOTS
        best = root / process.start.folder / f"checkpoint-{training.get('best_step')}"
        is_there = best.exists() or training["checkpoints"].get(best.name)  # the folder may have moved since
        can_load_best = is_there and not life.has_own_way
        if can_load_best and training["ended_with"] not in written[best.name]:
            yield f"does not end with the weights of {best.name}, the best"


def wrongs_in_saves(bench, outcome):
    """The last start's saves that do not answer as the live model did."""
    if bench.life.has_own_way:  # only the script knows how to load them
        return []
    found = []
    for folder, answer in bench.reload(outcome).items():
        live = numpy.array(outcome.processes[-1].report["saves"][folder]["answer"])
        if isinstance(answer, str):
            found.append(f"{folder} does not load: {answer}")
        elif not numpy.abs(live - answer).max() <= TOLERANCE * numpy.abs(live).max():
            found.append(f"{folder} loads as another model")
    return found


# Where stock is right.


class Comparison:
    """Finds the differences between the sides. Those that a departure explains go into `departures` instead."""

    def __init__(self, life, stock, ours):
        self.life, self.stock, self.ours = life, stock, ours
        self.departures = set()

    def of_processes(self, count):
        for theirs, mine in zip(self.stock.processes[:count], self.ours.processes, strict=False):
            for line in (*self._of_reports(theirs.report, mine.report), *self._of_last_checkpoints(theirs, mine)):
                yield f"in the {mine.start.name} start, {line}"

    def _of_reports(self, theirs, mine):
        for key in ("trainings", "given", "saves"):
            if difference := _difference(theirs[key], mine[key], key):
                yield difference
        for name, seen in theirs["seen"].items():  # we may copy what stock cannot
            if difference := _difference(seen, mine["seen"].get(name, "fails"), name):
                yield difference

    def _of_last_checkpoints(self, theirs, mine):
        answers = zip(theirs.report["last_checkpoints"], mine.report["last_checkpoints"], theirs.latest, strict=False)
        warnings = "\n".join(line for line in mine.log.splitlines() if "hfsavefix" in line and "warn" in line.lower())
        for highest, found, latest in answers:
            if found != latest:
                yield f"get_last_checkpoint gives {found}, not {latest}"
            elif found != highest:
                self.departures.add(LATER_RUN)
                if Path(highest).name not in warnings:
                    yield f"no warning names {highest}, which stock would take"

    def of_files(self):
        yield from self.of_names()
        theirs, mine = files_in(self.stock.root), files_in(self.ours.root)
        for name in sorted(theirs.keys() & mine.keys()):
            if difference := self._of_contents(theirs[name], mine[name]):
                yield f"{name} differs: {difference}"
            on_stock, mode = mode_of(theirs[name]), mode_of(mine[name])
            ignores_umask = name.endswith(".safetensors") and on_stock == 0o600  # as safetensors 0.8 does
            if mode != on_stock and not (ignores_umask and mode == 0o666 & ~UMASK):
                yield f"{name} has mode {mode:o}, and {on_stock:o} on stock"

    def of_names(self):
        theirs, mine = files_in(self.stock.root), files_in(self.ours.root)
        aside = {name: path for name, path in mine.items() if ASIDE in name}
        moved = {str(Path(name).parent.parent / path.name) for name, path in aside.items()}
        for name in sorted(theirs.keys() - mine.keys()):
            if not (name in moved and self._would_be_loaded(name)) and not self._is_our_stale_index(name):
                yield f"{name} is {'moved aside' if name in moved else 'missing'}"
        for name, path in aside.items():
            old = str(Path(name).parent.parent / path.name)
            is_config = path.name == "config.json" and len(list(path.parent.iterdir())) > 1  # a copy, for the weights
            if self._would_be_loaded(old):
                self.departures.add(MOVED_ASIDE)
            elif not is_config and (old in mine or old not in theirs):
                yield f"{name} is kept, though stock replaces or deletes it"
        for name in sorted(mine.keys() - theirs.keys() - aside.keys()):
            if Path(name).name not in RECORDS:
                yield f"{name} is extra"

    def _is_in_target(self, name):
        return Path(name).parent in (Path(start.folder, self.life.target) for start in self.life.starts)

    def _would_be_loaded(self, name):
        """Whether the loader would take this file in place of what the script saved after it."""
        hiding = {
            "saves shards over it": ["model.safetensors"],
            "saves shards, then one file": ["model.safetensors"],
            "merges and saves over it": ADAPTER,
        }
        return self._is_in_target(name) and Path(name).name in hiding.get(self.life.sequel, [])

    def _is_our_stale_index(self, name):
        is_stale = self.life.sequel == "saves shards, then one file"
        return is_stale and self._is_in_target(name) and Path(name).name == INDEX

    def _of_contents(self, theirs, mine):
        if _bytes(theirs) == _bytes(mine):
            return None
        first, second = _contents(theirs), _contents(mine)
        if theirs.name.startswith("adapter_model."):
            beyond_lora = self.ours.processes[-1].report["beyond_lora"]
            added = (second.keys() - first.keys()) & {*beyond_lora}
            second = {name: tensor for name, tensor in second.items() if name not in added}
            self.departures.update([BASE_WEIGHTS] if added else [])
        return _difference(first, second, "")


def _bytes(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist() if not name.endswith("serialization_id")]


def _contents(path):
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
        if metadata.get("writer") == "hfsavefix":  # our writer's mark, which no loader reads
            del metadata["writer"]
        return {"metadata": metadata, **safetensors.torch.load_file(path)}
    if path.suffix == ".json":
        return read_json(path)
    if zipfile.is_zipfile(path):
        loaded = torch.load(path, weights_only=False)  # the test's own script wrote it
        return loaded.to_dict() if path.name == "training_args.bin" else loaded
    return path.read_bytes()


def _difference(theirs, mine, where):
    """The first place at which two nested values differ, or None."""
    if isinstance(theirs, (list, tuple)) and isinstance(mine, (list, tuple)) and len(theirs) == len(mine):
        theirs, mine = dict(enumerate(theirs)), dict(enumerate(mine))
    if isinstance(theirs, dict) and isinstance(mine, dict):
        keys = (key for key in {**theirs, **mine} if not str(key).endswith(TIMES))
        found = (_difference(theirs.get(key, "absent"), mine.get(key, "absent"), f"{where}/{key}") for key in keys)
        return next(filter(None, found), None)
    arrays = (torch.Tensor, numpy.ndarray)
    if isinstance(theirs, arrays) and isinstance(mine, arrays):
        is_same = (theirs.dtype, theirs.shape) == (mine.dtype, mine.shape) and (theirs == mine).all()
        return None if is_same else f"{where} has other values"
    if isinstance(theirs, arrays) or isinstance(mine, arrays):
        return f"{where} is {'missing' if isinstance(theirs, arrays) else 'extra'}"
    return None if theirs == mine else f"{where} is {mine!r:.120}, and {theirs!r:.120} on stock"
