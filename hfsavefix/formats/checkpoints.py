"""The files of Trainer's and accelerate's checkpoints, and the problems that those files show."""

from __future__ import annotations

import contextlib
import enum
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors, torch_zip

MARKER = "checkpoint-is-incomplete.txt"  # transformers' own name for it
RECORD = "hfsavefix-checkpoint.json"
PREVIOUS = "_previous-hfsavefix"  # an earlier write of the same checkpoint. Hub pushes skip the underscore
STATE = "trainer_state.json"
OF_A_PROJECT = "checkpoints"  # the subfolder in which accelerate numbers them
_ARGUMENTS = "training_args.bin"
_SCHEDULER = "scheduler.pt"
_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer(\.pt.*|\.bin|_\d+.*)?|global_step\d+")
_OUR_STATE = r"epoch_start_rng_\d+\.json|prompt_encoder\.safetensors|outside_parameters_rank\d+\.pth"
_ONLY_OURS = re.compile(rf"{_OUR_STATE}|hfsavefix\.json")
_OTHER_STATE = re.compile(rf"rng_state(_\d+)?\.pth|scheduler\.pt|scaler\.pt|latest|trainer_state\.json|{_OUR_STATE}")
_ACCELERATES_STATE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl|(scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
)
_BACKENDS_WEIGHTS = re.compile(r"pytorch_model_fsdp.*|pytorch_model(_\d+)?")  # accelerate's ZeRO has the second
_ACCELERATES_LAST = "random_states_0.pkl"
_OPTIONAL = re.compile(rf"(rng_state|random_states|scaler|sampler|dl_state_dict)[._].*|{_OUR_STATE}")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".distcp", ".pkl")
_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22


class Damage(enum.IntEnum):
    """How much a problem matters."""

    MINOR = 0  # upstream goes on in spite of it, as without an RNG state
    LOST = 1  # a finished checkpoint has lost weights or state, perhaps on purpose
    UNLOADABLE = 2  # there is no record, and upstream cannot resume from it. A kill on stock leaves that
    TORN = 3  # our marker, or a file's own format, shows that a write did not end


class Problem(NamedTuple):
    text: str  # completes "The checkpoint ..."
    damage: Damage


def missing(names: Collection[str]) -> Iterator[Problem]:
    """Yields the problems of a finished checkpoint that is missing these files."""
    optional = set(filter(_OPTIONAL.fullmatch, names))
    if needed := set(names) - optional:
        yield Problem(f"is missing {some(needed)}", Damage.LOST)
    if optional:
        yield Problem(f"is missing {some(optional)}", Damage.MINOR)


def truncated(names: Iterable[object]) -> Problem:
    return Problem(f"has a truncated {some(names)}", Damage.TORN)


class Arguments(NamedTuple):
    """What a checkpoint's `training_args.bin` says of its job. Stock leaves it out of a sharded FSDP checkpoint."""

    ranks: int = 0
    batch_size: int = 0  # on each rank
    accumulation: int = 0
    finds_batch_size: bool = False
    splits_batches: bool = False
    shares_batches: bool = False  # among the ranks of a layer or a sequence
    saves_on_each_node: bool = False  # so one disk may hold only its own ranks' files


def is_checkpoint(path: Path) -> bool:
    """`trainer_state.json` alone does not show one: `save_state()` also puts it beside a final model."""
    return path.is_dir() and (
        step_in_name(path) is not None
        or any((path / name).exists() for name in (MARKER, RECORD, _SCHEDULER, "rng_state.pth", _ACCELERATES_LAST))
    )


def step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"checkpoint[-_](\d+)", path.name)
    return int(match[1]) if match else None


def step_of(path: Path) -> int | None:
    """Returns the step that a checkpoint records, or failing that the one in its name."""
    with contextlib.suppress(SaveError, OSError):
        step = folders.read_json(path / STATE).get("global_step")
        if isinstance(step, int):
            return step
    return step_in_name(path)


def newest_first(run: Path, pattern: str = "checkpoint[-_]*") -> list[Path]:
    """Lists the checkpoints' folders, in the order of the numbers in their names."""
    found = [path for path in run.glob(pattern) if step_in_name(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_in_name(path) or 0, reverse=True)


def run_folder(path: Path) -> Path:
    """Returns the folder of the checkpoints, which is a subfolder if `path` is an accelerate project's folder."""
    return path / OF_A_PROJECT if not newest_first(path) and newest_first(path / OF_A_PROJECT) else path


def is_training_state(name: str) -> bool:
    """Returns whether upstream may write this entry of a checkpoint, after the model's own files."""
    return any(each.fullmatch(name) for each in (_OPTIMIZER, _OTHER_STATE, _ACCELERATES_STATE, _BACKENDS_WEIGHTS))


def is_only_ours(name: str) -> bool:
    return bool(_ONLY_OURS.fullmatch(name))


def is_upstreams_state(name: str, beside: Collection[str]) -> bool:
    """Returns whether it is training state, under a name that upstream would have used beside those files."""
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
    """Returns whether rank 0 got to the end of its part."""
    return any(map(is_written_last, os.listdir(checkpoint)))


def has_optimizer_state(checkpoint: Path) -> bool:
    """Trainer loads none without the scheduler's, unless DeepSpeed does it."""
    names = os.listdir(checkpoint)
    return any(map(_OPTIMIZER.fullmatch, names)) and (_SCHEDULER in names or "latest" in names)


def problems_in_files(checkpoint: Path, rank: int | None) -> list[Problem]:
    """Examines a checkpoint that has no record. Given a `rank`, only that rank's RNG state is asked for."""
    names = set(os.listdir(checkpoint))
    is_accelerates = checkpoint.name.startswith("checkpoint_") or _ACCELERATES_LAST in names
    if STATE in names or not is_accelerates:
        return list(_problems_of_trainers(checkpoint, names, rank))
    files = _files_in(checkpoint)
    problems = list(_truncated_among(checkpoint, [path for path in files if path.parent == checkpoint]))
    if not any(name.startswith("random_states_") for name in names):
        has_weights = any(map(_may_be_weights, (path.relative_to(checkpoint) for path in files)))
        problems.append(Problem(f"is missing {_ACCELERATES_LAST}", Damage.MINOR if has_weights else Damage.UNLOADABLE))
    return problems


def _files_in(checkpoint: Path) -> list[Path]:
    return [path for pattern in ("*", "*/*") for path in checkpoint.glob(pattern) if path.is_file()]


def _problems_of_trainers(checkpoint: Path, names: set[str], rank: int | None) -> Iterator[Problem]:
    if STATE not in names:
        yield Problem(f"is missing {STATE}", Damage.UNLOADABLE)
    elif is_truncated(checkpoint / STATE):
        yield truncated([STATE])
    yield from _truncated_among(checkpoint, _files_in(checkpoint))
    job = saved_arguments(checkpoint)
    absent = {*absent_weights(checkpoint), *_absent_state(checkpoint, names, job)}
    if any(name.startswith("rng_state_") for name in names):
        ranks = range(0 if job.saves_on_each_node else job.ranks) if rank is None else range(job.ranks)[rank:][:1]
        absent |= {f"rng_state_{each}.pth" for each in ranks} - names
    elif _SCHEDULER in names and "rng_state.pth" not in names:  # `save_only_model` writes neither
        absent.add("rng_state.pth" if job.ranks == 1 else "rng_state_*.pth")
    yield from missing(absent)


def _truncated_among(checkpoint: Path, files: list[Path]) -> Iterator[Problem]:
    names = (path.relative_to(checkpoint) for path in files)
    upstreams = [name for name in names if is_training_state(name.parts[0]) or folders.is_weight_file(name)]
    if cut := [name for name in upstreams if name.suffix != ".json" and is_truncated(checkpoint / name)]:
        yield truncated(cut)


def is_truncated(path: Path, recorded_size: int = 0) -> bool:
    """People edit these files, so a size counts only where the format cannot show its own end."""
    size = path.stat().st_size
    if size == recorded_size > 0:  # an override may write any format under upstream's names
        return False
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


def _may_be_weights(name: Path) -> bool:
    """A subclass may give its weights any name, so any file of tensors will do."""
    entry = name.parts[0]
    is_state = _OPTIMIZER.fullmatch(entry) or _OTHER_STATE.fullmatch(entry) or entry == _ARGUMENTS
    return "model_states" in name.name or (name.suffix in (".safetensors", *_TORCH_SUFFIXES) and not is_state)


def absent_weights(checkpoint: Path) -> Iterator[str]:
    if not any(_may_be_weights(path.relative_to(checkpoint)) for path in _files_in(checkpoint)):
        yield "the weights"
    entry = folders.entry_point(checkpoint)
    if entry is not None and folders.is_index(entry):
        try:
            yield from (shard.name for shard in set(folders.weight_map(entry).values()) if not shard.is_file())
        except SaveError:
            yield f"a readable {entry.name}"


def _absent_state(checkpoint: Path, names: set[str], job: Arguments) -> Iterator[str]:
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


def saved_arguments(checkpoint: Path) -> Arguments:
    """Reads the arguments without importing their class. If they do not give the ranks, the ranks' files do."""
    try:
        saved = torch_zip.read(checkpoint / _ARGUMENTS, any_class=True)
    except (SaveError, OSError):
        saved = None

    def number(name: str, within: str | None = None) -> int:
        value = getattr(getattr(saved, within, None) if within else saved, name, 0)
        return value if isinstance(value, int) else 0

    return Arguments(
        ranks=number("num_processes", "distributed_state") or _ranks_with_files(checkpoint),
        batch_size=number("per_device_train_batch_size") * max(number("_n_gpu"), 1),
        accumulation=number("gradient_accumulation_steps"),
        finds_batch_size=bool(number("auto_find_batch_size")),
        splits_batches=bool(number("split_batches", "accelerator_config")),
        shares_batches=any(number(f"{way}_size", "parallelism_config") > 1 for way in ("tp", "cp", "sp")),
        saves_on_each_node=bool(number("save_on_each_node")),
    )


def _ranks_with_files(checkpoint: Path) -> int:
    pattern = re.compile(r"(?:rng_state_|__|.*zero_pp_rank_)(\d{1,6})(?:\.pth|_0\.distcp|_mp.*)")
    matches = (pattern.fullmatch(path.name) for path in _files_in(checkpoint))
    return max((int(match[1]) + 1 for match in matches if match), default=1)
