"""Whether a Trainer checkpoint is whole, judged from its files alone. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import os
import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors

MARKER = "checkpoint-is-incomplete.txt"  # transformers' own name for it
STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
_SCHEDULER = "scheduler.pt"
_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer(\.pt.*|\.bin|_\d+.*)?|global_step\d+")
_OTHER_STATE = re.compile(r"rng_state(_\d+)?\.pth|scheduler\.pt|scaler\.pt|latest|trainer_state\.json")
_BACKENDS_WEIGHTS = re.compile(r"pytorch_model_fsdp.*")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".distcp")
_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22


class Lack(NamedTuple):
    what: str  # completes "it lacks ..."
    is_fatal: bool = False  # otherwise a resume may still be tried, and will not be exact


class Judgement(NamedTuple):
    resumable: bool
    checkpoint: Path | None  # the one that a resume would use
    step: int | None
    torn: dict[Path, list[str]]  # what each torn checkpoint lacks


class _Job(NamedTuple):
    ranks: int
    saves_on_each_node: bool  # so one disk may hold only its own ranks' files


def judge(path: Path) -> Judgement | None:
    """Judges a checkpoint, or every checkpoint in a run folder. None if `path` is neither."""
    found = [path] if is_checkpoint(path) else newest_first(path)
    if not found:
        return None
    lacking = {checkpoint: lacks(checkpoint) for checkpoint in found}
    whole = next((checkpoint for checkpoint in found if not lacking[checkpoint]), None)
    torn = {checkpoint: [lack.what for lack in each] for checkpoint, each in lacking.items() if each}
    return Judgement(whole is not None, whole, None if whole is None else step_of(whole), torn)


def is_checkpoint(path: Path) -> bool:
    """Not by `trainer_state.json` alone, which `save_state()` also puts in a run folder and beside a final model."""
    return path.is_dir() and (
        step_in_name(path) is not None or any((path / name).exists() for name in (MARKER, _SCHEDULER, "rng_state.pth"))
    )


def step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    return int(match[1]) if match else None


def step_of(path: Path) -> int | None:
    """The step that a checkpoint records, or failing that the one in its name."""
    with contextlib.suppress(SaveError, OSError):
        step = folders.read_json(path / STATE).get("global_step")
        if isinstance(step, int):
            return step
    return step_in_name(path)


def newest_first(run: Path) -> list[Path]:
    found = [path for path in run.glob("checkpoint-*") if step_in_name(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_in_name(path) or 0, reverse=True)


def is_marked(checkpoint: Path) -> bool:
    """An empty folder counts: its writer died before it could put the marker in."""
    return (checkpoint / MARKER).exists() or not any(checkpoint.glob("*"))


def is_training_state(name: str) -> bool:
    """Whether Trainer writes this entry of a checkpoint after the model's own files."""
    return any(pattern.fullmatch(name) for pattern in (_OPTIMIZER, _OTHER_STATE, _BACKENDS_WEIGHTS))


def lacks(checkpoint: Path, rank: int | None = None) -> list[Lack]:
    """Empty if the checkpoint is whole. Given a `rank`, only that rank's RNG state is asked for."""
    if not checkpoint.is_dir():
        return [Lack("its folder", True)]
    try:
        return list(_lacks(checkpoint, rank))
    except OSError as error:
        return [Lack(f"files that can be read ({error})", True)]


def _lacks(checkpoint: Path, rank: int | None) -> Iterator[Lack]:
    names = set(os.listdir(checkpoint))
    if MARKER in names:
        yield Lack(f"the end of its save ({MARKER} is still there)", True)
    try:
        folders.read_json(checkpoint / STATE)
    except (SaveError, FileNotFoundError):
        yield Lack(f"the end of {STATE}" if STATE in names else STATE, True)
    files = [path for pattern in ("*", "*/*") for path in checkpoint.glob(pattern) if path.is_file()]
    if cut := [str(path.relative_to(checkpoint)) for path in files if _is_cut_short(path, checkpoint)]:
        yield Lack(f"the end of {some(cut)}", True)
    job = _job(checkpoint, files)
    if absent := {*_absent_weights(checkpoint, files), *_absent_state(checkpoint, names, job)}:
        yield Lack(some(absent))
    # A checkpoint with no RNG state at all was saved, or stripped, on purpose.
    if any(name.startswith("rng_state_") for name in names):
        ranks = range(0 if job.saves_on_each_node else job.ranks) if rank is None else range(job.ranks)[rank:][:1]
        if absent := {f"rng_state_{each}.pth" for each in ranks} - names:
            yield Lack(some(absent))


def _is_cut_short(path: Path, checkpoint: Path) -> bool:
    entry = path.relative_to(checkpoint).parts[0]
    if not (is_training_state(entry) or folders.is_weight_file(path)):
        return False  # the script's own
    if path.suffix == ".safetensors":
        try:
            safetensors.read(path)
        except SaveError as error:
            return not isinstance(error, UnknownFormatError)
    if path.suffix not in _TORCH_SUFFIXES:
        return False
    size = path.stat().st_size
    if size < _ZIP_END_BYTES:
        return size > 0 or path.suffix != ".distcp"  # a rank may have no tensors of its own
    with open(path, "rb") as file:
        start = file.read(4)
        file.seek(size - _ZIP_END_BYTES)
        return start == _ZIP_START and file.read(4) != _ZIP_END


def _absent_weights(checkpoint: Path, files: list[Path]) -> Iterator[str]:
    """A subclass may give its weights any name, so any file of tensors will do."""

    def may_be_weights(path: Path) -> bool:
        entry = path.relative_to(checkpoint).parts[0]
        is_state = _OPTIMIZER.fullmatch(entry) or _OTHER_STATE.fullmatch(entry) or entry == _ARGUMENTS
        return "model_states" in path.name or (path.suffix in (".safetensors", *_TORCH_SUFFIXES) and not is_state)

    if not any(map(may_be_weights, files)):
        yield "the weights"
    entry = folders.entry_point(checkpoint)
    if entry is not None and folders.is_index(entry):
        try:
            yield from (shard.name for shard in set(folders.weight_map(entry).values()) if not shard.is_file())
        except SaveError:
            yield f"a readable {entry.name}"


def _absent_state(checkpoint: Path, names: set[str], job: _Job) -> Iterator[str]:
    has_optimizer, on_deepspeed = any(map(_OPTIMIZER.fullmatch, names)), any(checkpoint.glob("global_step*"))
    if not has_optimizer and names & {_SCHEDULER, "latest"}:
        yield "the optimizer's state"
    if has_optimizer and _SCHEDULER not in names and not on_deepspeed:  # DeepSpeed may hold the scheduler
        yield _SCHEDULER
    if job.saves_on_each_node:
        return
    for folder in {path.parent for path in checkpoint.glob("*/*.distcp")}:
        index = folder / ".metadata"
        listed = re.findall(rb"__\d+_\d+\.distcp", index.read_bytes()) if index.is_file() else [b".metadata"]
        yield from (f"{folder.name}/{name}" for name in {name.decode() for name in listed} - set(os.listdir(folder)))
    if on_deepspeed and "latest" not in names:
        yield "latest"
    for kind in ("optim", "model"):
        count = len(list(checkpoint.glob(f"global_step*/*zero_pp_rank_*_{kind}_states.pt")))
        if 0 < count < job.ranks:
            yield f"{job.ranks - count} of {job.ranks} ZeRO files *_{kind}_states.pt"


def _job(checkpoint: Path, files: list[Path]) -> _Job:
    """From the saved arguments, which stock leaves out of a sharded FSDP checkpoint, and from the ranks' files."""
    recorded = _numbers_in(checkpoint / _ARGUMENTS, ("num_processes", "save_on_each_node"))
    numbered = (re.fullmatch(r"(?:rng_state_|__)(\d{1,6})(?:\.pth|_0\.distcp)", path.name) for path in files)
    ranks = recorded.get("num_processes") or max((int(match[1]) + 1 for match in numbered if match), default=1)
    return _Job(ranks, bool(recorded.get("save_on_each_node")))


def _numbers_in(archive: Path, keys: tuple[str, ...]) -> dict[str, int]:
    """The small number or truth value that follows each key in a `torch.save` file, read from its opcodes."""
    found: dict[str, int] = {}
    with contextlib.suppress(Exception), zipfile.ZipFile(archive) as members:  # a damaged one can raise anything
        with members.open(next(name for name in members.namelist() if name.endswith("/data.pkl"))) as member:
            data = member.read(2**24)
        key = None
        for opcode, argument, _ in pickletools.genops(data):
            if key and opcode.name in ("BININT1", "BININT2", "NEWTRUE", "NEWFALSE"):
                found.setdefault(key, argument or int(opcode.name == "NEWTRUE"))
            if "PUT" not in opcode.name:
                key = argument if argument in keys else None
    return found
