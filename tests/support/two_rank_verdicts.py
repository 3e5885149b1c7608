"""Runs a drawn program on stock and with the fixes, and judges both from their files, with no help from hfsavefix."""

import dataclasses
import json
import re
import shutil
import stat
import zipfile
from pathlib import Path

import safetensors.torch
import torch

from hfsavefix.selftest.training import STEPS
from support import TRANSFORMERS, Lab, read_json, tensors, two_rank_script
from support.two_rank_programs import OVERRIDES
from support.two_rank_script import ADDED, DROPPED, UMASK

RECORDS = ("hfsavefix.json", "hfsavefix-checkpoint.json", *(f"epoch_start_rng_{rank}.json" for rank in range(4)))
ASIDE = "_replaced-hfsavefix"
BUG = "bug in hfsavefix"  # in the warning by which it says that it has left a call to stock
WEIGHTS = {
    "full": re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
    "lora": re.compile(r"adapter_model\.safetensors"),
}
CONFIGS = {"full": "config.json", "lora": "adapter_config.json"}
SIDE_FILES = re.compile(r"((generation_)?config|tokenizer(_config)?|special_tokens_map)\.json|training_args\.bin")
INDEX = "model.safetensors.index.json"
ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
ADAPTER_FILES = (*ADAPTER, "README.md")
USERS_FILES = ("notes.txt", "ema.safetensors", "logs/events.txt")
STALL_SECONDS = 10


@dataclasses.dataclass
class Outcome:
    root: Path  # the working directory
    before: Path  # a copy of it, from before the program ran
    reports: list[dict]  # by rank
    logs: list[str]


def run(lab, program, side, shim):
    """Runs the program in a folder named after its side. For patched libraries, pass their lab and no shim."""
    root, before, reports = (lab.folder / side / part for part in ("work", "before", "reports"))
    reports.mkdir(parents=True)
    _prepare(lab, program, before)
    shutil.copytree(before, root)
    # A lone rank may sit out the whole timeout. No other should, so theirs can allow for a busy machine.
    timeout = 1 if program.callers == "rank 0 alone" else 10
    patience = 15 if shim else program.lateness + 3
    ranks = Lab(lab.launcher, lab.workspace, root).start(
        two_rank_script.main,
        program.setup,
        timeout=patience + 40,
        program=dataclasses.asdict(program),
        reports=reports,
        shim_timeout=timeout if shim else None,
        patience=patience,
    )
    paths = [reports / f"{rank}.json" for rank in range(2)]
    silent = [{"ending": "hangs" if code is None else "dies"} for code in ranks.codes]
    found = [read_json(path) if path.exists() else report for path, report in zip(paths, silent, strict=True)]
    # None is from a rank that never began to train.
    assert all(report.get("is_sharded") in (None, program.is_sharded) for report in found), found
    return Outcome(root, before, found, ranks.logs)


def judge(lab, program, stock, ours):
    """The verdict, "right on stock", "mended" or "refused", and our faults: what stands in the way of it."""
    harm = [*_lost_files(program, ours), *_forged_paths(program, ours), *_leftovers(program, ours)]
    harm += [*_removed_files(program, stock, ours), *own_bugs(ours.logs)]
    if not wrongs(lab, program, stock):
        return "right on stock", (wrongs(lab, program, ours) or [*_differences(program, stock, ours)]) + harm
    # Upstream's `_save` does nothing on the other ranks, and they cannot know what rank 0 was given.
    refusing = [0] if program.call == "_save" else program.calling_ranks
    if all(ours.reports[rank]["ending"] == "raises SaveError" for rank in refusing):
        return "refused", [*_damage_to_old_model(program, ours), *harm]
    return "mended", (wrongs(lab, program, ours) or [*_widened_modes(program, ours)]) + harm


def judge_diffs(lab, program, stock, ours):
    """The same for the diffs, which need not mend a program, but must make none worse."""
    harm = [*_lost_files(program, ours)]
    if not wrongs(lab, program, stock):
        # DeepSpeed copies its converter, which a diff changes, into each checkpoint.
        differences = [line for line in _differences(program, stock, ours) if "/zero_to_" not in line]
        return "right on stock", (wrongs(lab, program, ours) or differences) + harm
    theirs, mine = files_in(stock.root), files_in(ours.root)
    lost = [name for name in sorted(theirs.keys() - mine.keys()) if "global_step" in name]
    harm += [f"{name}, which holds trained weights, is missing" for name in lost]
    if not wrongs(lab, program, ours):
        return "mended", harm
    if program.backend.endswith("sharded") and (program.call, program.callers) == ("save_model", "rank 0 alone"):
        return "gathers alone", harm  # stock saves nothing here, and with a full state dict it gathers alone too
    if all(report["ending"] == "returns" for report in stock.reports):
        harm += [f"a rank {report['ending']}" for report in ours.reports if report["ending"] != "returns"]
    return "wrong as on stock", harm


def _damage_to_old_weights(program, ours):
    for old in picked_files(ours.before / program.folder, "full"):
        if not _is_untouched(old, ours.root / program.folder / old.name):
            yield f"{old.name} is changed or gone, though the save raised"


# The folder beforehand.


def _prepare(lab, program, root):
    folder = root / program.folder
    (root / "run").mkdir(parents=True)
    (folder.parent / "args.json").write_text('{"beside": "the folder"}')
    if program.holds == "user's files":
        (folder / "logs").mkdir(parents=True)
        for name in USERS_FILES:
            (folder / name).write_bytes(safetensors.torch.save({"mine": torch.ones(2)}))
    elif program.holds:
        _write_older_model(lab, program, folder)
    for path in files_in(root).values():
        path.chmod(0o600 if program.private and path.is_relative_to(folder) else 0o666 & ~UMASK)


def _write_older_model(lab, program, folder):
    """Untrained weights, in files as upstream writes them."""
    tuning = "lora" if program.holds == "adapter" else "full"
    shutil.copytree(lab.reference(dataclasses.replace(program.setup, tuning=tuning), 0), folder, dirs_exist_ok=True)
    torch.save({"hub_token": "older"}, folder / "training_args.bin")
    if program.call == "checkpoints":
        (folder / "trainer_state.json").write_text(f'{{"global_step": {STEPS}}}')
    if program.holds == "shards":
        write_as_shards(folder)


def write_as_shards(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(sorted(weights))}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in weights.items() if files[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


# The oracle.


def wrongs(lab, program, outcome):
    """Why the outcome is not what the program asked for. Empty if it is."""
    failed = [
        f"rank {rank} {report['ending']} {report.get('message', '')}".strip()
        for rank, report in enumerate(outcome.reports)
        if report["ending"] != "returns"
    ]
    if failed:
        return failed
    found = []
    for name, step in program.targets.items():
        folder = outcome.root / name
        if name not in program.checkpoints:
            problems = _model_problems(lab, program, folder, step)
        elif program.save_total_limit and step < STEPS:
            problems = ["was not rotated out"] if folder.exists() else []
        else:
            problems = _checkpoint_problems(lab, program, folder, step)
        found += [f"{name} {problem}" for problem in problems]
    return found


def picked_files(folder, tuning):
    """The weight files that `from_pretrained` would read."""
    single = folder / ("adapter_model.safetensors" if tuning == "lora" else "model.safetensors")
    index = folder / INDEX
    if single.exists():
        return [single]
    if tuning == "full" and index.exists():
        return [folder / file for file in sorted(set(read_json(index)["weight_map"].values()))]
    return []


def _model_problems(lab, program, folder, step):
    files = picked_files(folder, program.tuning)
    if not files or not all(path.exists() for path in files):
        yield "has no weights, or lacks a shard"
        return
    found = {name: tensor for path in files for name, tensor in safetensors.torch.load_file(path).items()}
    expected = _expected_tensors(lab, program, step)
    wrong = sorted(found.keys() ^ expected.keys()) or [n for n in expected if not _is_close(found[n], expected[n])]
    if wrong:
        yield f"has {len(wrong)} wrong, missing or extra tensors, such as {wrong[0]}"
    if program.tuning == "full" and (folder / "adapter_config.json").exists():
        yield "has a stale adapter, which loading attaches"
    by_hand = None if _has_backends_weights(folder, step) and folder.match("checkpoint-*") else program.override
    for name in filter(None, (CONFIGS[program.tuning], OVERRIDES.get(by_hand))):
        if not (folder / name).exists():
            yield f"lacks {name}"


def _expected_tensors(lab, program, step):
    expected = tensors(lab.reference(program.setup, step))
    if program.edit == "cast":
        return {name: tensor.to(torch.bfloat16) for name, tensor in expected.items()}
    if program.edit == "added":
        expected[ADDED] = torch.ones(3)
    if program.edit == "dropped":
        del expected[DROPPED]
    return expected


def _is_close(found, expected):
    rounding = 2**-7 if expected.dtype == torch.bfloat16 else 0
    alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(found.float(), expected.float(), atol=2e-6, rtol=rounding)


def _checkpoint_problems(lab, program, folder, step):
    if not (folder / "trainer_state.json").exists():
        yield "lacks trainer_state.json"
    if (folder / "checkpoint-is-incomplete.txt").exists():
        yield "is marked as incomplete"
    if picked_files(folder, program.tuning) or not _has_backends_weights(folder, step):
        yield from _model_problems(lab, program, folder, step)


def _has_backends_weights(folder, step):
    """Both ranks' shards, in the backend's own format. Their values are compared between the two sides only."""
    patterns = ("pytorch_model_fsdp_0/*.distcp", f"global_step{step}/*optim_states.pt")
    return any(len(list(folder.glob(pattern))) == 2 for pattern in patterns)


# What holds for our side, whatever stock does.


def _lost_files(program, ours):
    for name, old in files_in(ours.before).items():
        is_users = name.endswith(USERS_FILES) or (program.tuning == "lora" and WEIGHTS["full"].fullmatch(old.name))
        if is_users and not _is_untouched(old, ours.root / name):
            yield f"{name}, which the save does not replace, is changed or gone"


def _removed_files(program, stock, ours):
    """A file that the loader would take in place of the new model goes aside. Any other goes only as on stock."""
    for name, old in files_in(ours.before).items():
        if (ours.root / name).exists() or not (stock.root / name).exists():
            continue
        places = (ours.root / name).parent.glob(f"{ASIDE}*")
        is_aside = any(_is_untouched(old, place / old.name) for place in places)
        # Where stock saves nothing it deletes nothing, but its writer would have deleted these.
        is_old_shard = old.match("model-*-of-*.safetensors") and picked_files((ours.root / name).parent, "full")
        if _would_be_loaded(program, ours, name):
            if not is_aside:
                yield f"{name} is deleted, and not moved aside"
        elif not is_old_shard:
            yield f"{name} is gone, though the loader would not take it"


def _would_be_loaded(program, ours, name):
    """Whether this old file, had it stayed, would be loaded in place of the new model or on top of it."""
    folder, file = (ours.root / name).parent, Path(name).name
    if file in ADAPTER:
        return program.tuning == "full" or not (folder / file).exists()
    if program.tuning == "lora" or not WEIGHTS["full"].fullmatch(file):
        return False
    preferred = ["model.safetensors"] if file == "model.safetensors" else ["model.safetensors", INDEX]
    return not any((folder / entry).exists() for entry in preferred)


def _forged_paths(program, ours):
    given = {folder for report in ours.reports for folder in report.get("given", [])}
    for folder in sorted(given - program.targets.keys()):
        yield f"an override was given {folder}"


def _damage_to_old_model(program, ours):
    for name, old in files_in(ours.before).items():
        if not _is_untouched(old, ours.root / name):
            yield f"{name} is changed or gone, though the save raised"
    for tuning in WEIGHTS:
        old, new = (picked_files(root / program.folder, tuning) for root in (ours.before, ours.root))
        if [path.name for path in old] != [path.name for path in new]:
            yield f"{program.folder} has new weights, though the save raised"


def own_bugs(logs):
    return [line for log in logs for line in log.splitlines() if BUG in line]


def _leftovers(program, ours):
    for path in sorted(ours.root.rglob("*")):
        name = str(path.relative_to(ours.root))
        is_folder_aside = path.is_dir() and path.name.startswith(ASIDE)
        if "hfsavefix" in name and not (is_folder_aside or _is_ours_by_design(program, ours, name)):
            yield f"{name} is left behind"


def _widened_modes(program, ours):
    for name, path in files_in(ours.root).items():
        inherited = _inherited_mode(program, ours, name)
        if inherited and mode_of(path) & ~inherited and not name.endswith(".index.json"):
            yield f"{name} has mode {mode_of(path):o}, and what it replaced had {inherited:o}"


# Where stock is right.


def _differences(program, stock, ours):
    theirs, mine = files_in(stock.root), files_in(ours.root)
    for name in sorted(theirs.keys() - mine.keys()):  # for the shim, `_removed_files` judges the old weights
        if not (_is_old_weight_file(program, stock, name) and _is_untouched(stock.before / name, theirs[name])):
            yield f"{name} is missing"
    for name in sorted(mine.keys() - theirs.keys()):
        if not (_is_ours_by_design(program, ours, name) or _is_gained_by_checkpoint(program, stock, name)):
            yield f"{name} is extra"
    for name in sorted(theirs.keys() & mine.keys()):
        if not (_has_same_content(theirs[name], mine[name]) or _is_gained_by_checkpoint(program, stock, name)):
            yield f"{name} differs"
        if mode_of(mine[name]) not in _allowed_modes(program, stock, name):
            yield f"{name} has mode {mode_of(mine[name]):o}, and {mode_of(theirs[name]):o} on stock"
    for rank, (their_report, my_report) in enumerate(zip(stock.reports, ours.reports, strict=True)):
        for folder in sorted(set(their_report["given"]) - set(my_report["given"])):
            yield f"rank {rank}'s override was not called for {folder}"
        if my_report["seconds"] > their_report["seconds"] + STALL_SECONDS:
            yield f"rank {rank} stalls for {my_report['seconds'] - their_report['seconds']:.0f} s"


def _is_ours_by_design(program, ours, name):
    """A record, or an old file that the loader would have taken, moved aside with a copy of its config."""
    path = Path(name)
    if not path.parent.name.startswith(ASIDE):
        return path.name in RECORDS
    old = path.parent.parent / path.name
    is_stale = _would_be_loaded(program, ours, old) or path.name == CONFIGS["full"]
    return is_stale and _is_untouched(ours.before / old, ours.root / name)


def _is_old_weight_file(program, outcome, name):
    return WEIGHTS[program.tuning].fullmatch(Path(name).name) and (outcome.before / name).exists()


def _is_gained_by_checkpoint(program, stock, name):
    """A side file or the adapter, where stock wrote the backend's shards and not that file."""
    path = Path(name)
    step = program.checkpoints.get(str(path.parent))
    if not (program.is_sharded and step and _has_backends_weights(stock.root / path.parent, step)):
        return False
    if (stock.root / name).exists() and not _is_untouched(stock.before / name, stock.root / name):
        return False
    # Side files are written through the override, if there is one.
    by_hand = path.name == OVERRIDES.get(program.override) or path.match("rank-?.txt")
    return SIDE_FILES.fullmatch(path.name) or by_hand or (program.tuning == "lora" and path.name in ADAPTER_FILES)


def _allowed_modes(program, stock, name):
    on_stock, inherited = mode_of(stock.root / name), _inherited_mode(program, stock, name)
    if inherited:
        return on_stock, inherited
    if name.endswith(".safetensors") and on_stock == 0o600:  # safetensors 0.8 ignores the umask
        return on_stock, 0o666 & ~UMASK
    return (on_stock,)


def _inherited_mode(program, outcome, name):
    """The mode of the file, or of the weights, that this file replaces. None if it replaces nothing."""
    old = outcome.before / name
    if old.exists():
        return mode_of(old)
    replaced = picked_files(old.parent, program.tuning) if WEIGHTS[program.tuning].fullmatch(old.name) else []
    return mode_of(replaced[0]) if replaced else None


def _has_same_content(theirs, mine):
    if theirs.read_bytes() == mine.read_bytes() or theirs.name == ".metadata":  # which holds a random id
        return True
    if theirs.suffix == ".safetensors":
        first, second = (dict(safetensors.deserialize(path.read_bytes())) for path in (theirs, mine))
        return first == second
    if theirs.suffix == ".json":
        return _settings(mine) in (_settings(theirs), _with_dtype_of_tensors(theirs))
    return zipfile.is_zipfile(theirs) and _storages(theirs) == _storages(mine)


def _settings(path):
    settings = read_json(path)
    settings.pop("transformers_version", None)  # the diffs are against a later patch release
    if path.name == "adapter_config.json":
        settings["target_modules"].sort()  # a set, in the order of its hashes
    if path.name.endswith(".index.json") and TRANSFORMERS < (4, 53):  # later releases write it, and so do we
        settings["metadata"].pop("total_parameters", None)
    return settings


def _with_dtype_of_tensors(path):
    settings, files = _settings(path), picked_files(path.parent, "full")
    if path.name == "config.json" and files:
        dtype = next(iter(safetensors.torch.load_file(files[0]).values())).dtype
        settings.update(dict.fromkeys(settings.keys() & {"dtype", "torch_dtype"}, str(dtype).removeprefix("torch.")))
    return settings


def _storages(path):
    """The tensors' bytes in a file of `torch.save`. The pickle beside them may hold the time of day."""
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist() if Path(name).parent.name == "data"]


def files_in(root):
    return {str(path.relative_to(root)): path for path in sorted(root.rglob("*")) if path.is_file()}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def _is_untouched(old, new):
    return old.exists() and new.exists() and (old.read_bytes(), mode_of(old)) == (new.read_bytes(), mode_of(new))
