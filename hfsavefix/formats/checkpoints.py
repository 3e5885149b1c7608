"""The files of Trainer's and accelerate's checkpoints, and what one without a record lacks. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import os
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors

MARKER = "checkpoint-is-incomplete.txt"  # transformers' own name for it
RECORD = "hfsavefix-checkpoint.json"
PREVIOUS = "_previous-hfsavefix"  # an earlier write of the same checkpoint. Hub pushes skip the underscore
STATE = "trainer_state.json"
OF_A_PROJECT = "checkpoints"  # the subfolder in which accelerate numbers them
_ARGUMENTS = "training_args.bin"
_SCHEDULER = "scheduler.pt"
_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer(\.pt.*|\.bin|_\d+.*)?|global_step\d+")
_ONLY_OURS = re.compile(r"epoch_start_rng_\d+\.json|prompt_encoder\.safetensors|hfsavefix\.json")
_OTHER_STATE = re.compile(
    r"rng_state(_\d+)?\.pth|scheduler\.pt|scaler\.pt|latest|trainer_state\.json"
    r"|epoch_start_rng_\d+\.json|prompt_encoder\.safetensors"
)
_ACCELERATES_STATE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl|(scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
)
_BACKENDS_WEIGHTS = re.compile(r"pytorch_model_fsdp.*|pytorch_model(_\d+)?")  # accelerate's ZeRO has the second
_ACCELERATES_LAST = "random_states_0.pkl"
_OF_A_STEP = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "auto_find_batch_size", "split_batches"),
    *("_n_gpu", "tp_size", "cp_size", "sp_size"),
)
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".distcp", ".pkl")
_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22


class Lack(NamedTuple):
    what: str  # completes "it lacks ..."
    is_fatal: bool = False  # otherwise a resume may still be tried, and will not be exact


class _Job(NamedTuple):
    ranks: int
    saves_on_each_node: bool  # so one disk may hold only its own ranks' files


def is_checkpoint(path: Path) -> bool:
    """Not by `trainer_state.json` alone, which `save_state()` also puts in a run folder and beside a final model."""
    return path.is_dir() and (
        step_in_name(path) is not None
        or any((path / name).exists() for name in (MARKER, RECORD, _SCHEDULER, "rng_state.pth", _ACCELERATES_LAST))
    )


def step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"checkpoint[-_](\d+)", path.name)
    return int(match[1]) if match else None


def step_of(path: Path) -> int | None:
    """The step that a checkpoint records, or failing that the one in its name."""
    with contextlib.suppress(SaveError, OSError):
        step = folders.read_json(path / STATE).get("global_step")
        if isinstance(step, int):
            return step
    return step_in_name(path)


def newest_first(run: Path, pattern: str = "checkpoint[-_]*") -> list[Path]:
    """By the numbers in their names alone."""
    found = [path for path in run.glob(pattern) if step_in_name(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_in_name(path) or 0, reverse=True)


def run_folder(path: Path) -> Path:
    """Where the checkpoints are, if `path` is an accelerate project's folder."""
    return path / OF_A_PROJECT if not newest_first(path) and newest_first(path / OF_A_PROJECT) else path


def is_training_state(name: str) -> bool:
    """Whether upstream may write this entry of a checkpoint, after the model's own files."""
    return any(each.fullmatch(name) for each in (_OPTIMIZER, _OTHER_STATE, _ACCELERATES_STATE, _BACKENDS_WEIGHTS))


def is_only_ours(name: str) -> bool:
    return bool(_ONLY_OURS.fullmatch(name))


def is_upstreams_state(name: str, beside: Collection[str]) -> bool:
    """As `is_training_state`, without the names that upstream would not have used beside those files."""
    if re.fullmatch(r"optimizer(_\d+)?\.bin", name):
        return any(each.startswith(("pytorch_model_fsdp", "random_states_")) for each in beside)
    if _ACCELERATES_STATE.fullmatch(name):
        return _ACCELERATES_LAST in beside
    return not re.fullmatch(r"optimizer_\d[^/]*", name) and is_training_state(name.partition("/")[0])


def holds_backends_weights(name: str) -> bool:
    entry = name.partition("/")[0]
    return entry.startswith("global_step") or bool(_BACKENDS_WEIGHTS.fullmatch(entry))


def is_written_last(name: str) -> bool:
    return name in (STATE, _ACCELERATES_LAST)


def has_ended(checkpoint: Path) -> bool:
    """Whether rank 0 got to the end of its part."""
    return any(map(is_written_last, os.listdir(checkpoint)))


def has_optimizer_state(checkpoint: Path) -> bool:
    """Trainer loads none without the scheduler's, unless DeepSpeed does it."""
    names = os.listdir(checkpoint)
    return any(map(_OPTIMIZER.fullmatch, names)) and (_SCHEDULER in names or "latest" in names)


def lacks_by_its_files(checkpoint: Path, rank: int | None) -> list[Lack]:
    """Given a `rank`, only that rank's RNG state is asked for."""
    names = set(os.listdir(checkpoint))
    is_accelerates = checkpoint.name.startswith("checkpoint_") or _ACCELERATES_LAST in names
    if STATE in names or not is_accelerates:
        return list(_lacks(checkpoint, names, rank))
    ends = [] if any(name.startswith("random_states_") for name in names) else [Lack(_ACCELERATES_LAST, True)]
    return [*ends, *_cut_short(checkpoint, [path for path in checkpoint.glob("*") if path.is_file()])]


def _lacks(checkpoint: Path, names: set[str], rank: int | None) -> Iterator[Lack]:
    try:
        folders.read_json(checkpoint / STATE)
    except (SaveError, FileNotFoundError):
        yield Lack(f"the end of {STATE}" if STATE in names else STATE, True)
    files = [path for pattern in ("*", "*/*") for path in checkpoint.glob(pattern) if path.is_file()]
    yield from _cut_short(checkpoint, files)
    job = _job(checkpoint, files)
    if absent := {*_absent_weights(checkpoint, files), *_absent_state(checkpoint, names, job)}:
        yield Lack(some(absent))
    # A checkpoint with no RNG state at all was saved, or stripped, on purpose.
    if any(name.startswith("rng_state_") for name in names):
        ranks = range(0 if job.saves_on_each_node else job.ranks) if rank is None else range(job.ranks)[rank:][:1]
        if absent := {f"rng_state_{each}.pth" for each in ranks} - names:
            yield Lack(some(absent))


def _cut_short(checkpoint: Path, files: list[Path]) -> Iterator[Lack]:
    names = (path.relative_to(checkpoint) for path in files)
    upstreams = [name for name in names if is_training_state(name.parts[0]) or folders.is_weight_file(name)]
    if cut := [name for name in upstreams if name.suffix != ".json" and is_cut_short(checkpoint / name)]:
        yield Lack(f"the end of {some(cut)}", True)


def is_cut_short(path: Path, recorded_size: int = 0) -> bool:
    """People edit these files, so a size counts only where the format cannot show its own end."""
    if path.suffix == ".json":
        try:
            folders.read_json(path)
        except SaveError:
            return True
    if path.suffix == ".safetensors":
        try:
            safetensors.read(path)
        except SaveError as error:
            return not isinstance(error, UnknownFormatError)
    size = path.stat().st_size
    if size < recorded_size and (path.suffix == ".distcp" or path.name in (".metadata", "latest") or size == 0):
        return True
    if path.suffix not in _TORCH_SUFFIXES:
        return False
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


def saved_arguments(checkpoint: Path) -> dict[str, int]:
    """Those that say how large a step was. Stock leaves them out of a sharded FSDP checkpoint."""
    return _numbers_in(checkpoint / _ARGUMENTS, _OF_A_STEP)


def ranks_of(checkpoint: Path) -> int:
    """Of the job that wrote it."""
    return _job(checkpoint, [*checkpoint.glob("*"), *checkpoint.glob("*/*")]).ranks


def _job(checkpoint: Path, files: list[Path]) -> _Job:
    """From the saved arguments, which stock leaves out of a sharded FSDP checkpoint, and from the ranks' files."""
    recorded = _numbers_in(checkpoint / _ARGUMENTS, ("num_processes", "save_on_each_node"))
    numbered = (
        re.fullmatch(r"(?:rng_state_|__|.*zero_pp_rank_)(\d{1,6})(?:\.pth|_0\.distcp|_mp.*)", path.name)
        for path in files
    )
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
