"""Suggests what to do about the problems that `check` found."""

from __future__ import annotations

import shlex
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.offline import check_side_files, choosing, discovery, side_files
from hfsavefix.offline.discovery import Found, NoWeightsError
from hfsavefix.offline.report import Report

_BAD_WEIGHTS = {"missing-tensors", "extra-tensors", "wrong-shape", "flattened", "non-finite", "digest"}


def add(folder: Path, base: Path | None, report: Report) -> None:
    codes = {problem.code for problem in report.problems}
    if codes & {"bad-config", "too-large"}:
        report.remedy = "Correct that file, then check again."
        return
    if "extra-tokens" in codes:
        report.remedy = (
            "Put the tokenizer that training used in its place. If it is this one, the model needs the rows too: call "
            "resize_token_embeddings(len(tokenizer)) before training, and save an adapter with "
            "save_embedding_layers=True."
        )
        return
    report.remedy = "The complete weights are not here. If the run left a checkpoint, run `hfsavefix check` on that."
    if codes & {"missing-tensors", "extra-tensors", "wrong-shape"}:
        report.remedy = f"If the config is another model's, put the right one in its place. Otherwise: {report.remedy}"
    places = (folder, folder.parent) if "no-weights" in codes else (folder,)
    for place in places:
        try:
            skip_own_files = bool(codes & _BAD_WEIGHTS) or place != folder
            found = choosing.find(place, base, thorough=False, skip_own_files=skip_own_files)
            return _recommend(found, folder, base, report)
        except choosing.UnknownStepError as error:
            if place == folder:
                _note_unknown_step(error, report)
                return _recommend(error.own, folder, base, report)
        except NoWeightsError as error:
            if place == folder and folder.is_dir():
                hint = str(error) if "raw-checkpoint" in codes else _hint_at_other_files(folder)
                report.remedy = hint or report.remedy
        except (SaveError, OSError) as error:
            if place == folder:
                report.remedy = str(error)
                return


def _hint_at_other_files(folder: Path) -> str | None:
    """Returns a hint about other files that may hold the weights, which must not be declared lost."""
    entries = folders.present(folder, ADAPTER_ENTRIES) + folders.model_entries(folder) + folders.other_entries(folder)
    if len(entries) > 1:
        return (
            f"The folder also has {entries[1].name}, which may be from another save. If that is the one you want, run "
            f"`hfsavefix recover {shlex.quote(str(entries[1]))} DST`."
        )
    unknown = discovery.unknown_in(folder)
    return str(unknown) if unknown else None


def note_later_steps(folder: Path, base: Path | None, report: Report) -> None:
    """Notes a checkpoint that is later than the model, so that the user does not delete it."""
    if not any(map(discovery.number_of, folder.iterdir())):
        return
    try:
        found = choosing.find(folder, base, thorough=False)
    except choosing.UnknownStepError as error:
        return _note_unknown_step(error, report)
    except SaveError as error:
        return report.skip("the comparison with the checkpoints", error)
    if found.folder != folder or found.place.is_dir():
        report.notes.append(
            f"{found.place} is from a later step than this model. `hfsavefix recover` would take that."
        )


def _note_unknown_step(error: choosing.UnknownStepError, report: Report) -> None:
    report.notes.append(f"{error.own.place.name} does not record its step, so {error.last.place} may be later.")


def _recommend(found: Found, folder: Path, base: Path | None, report: Report) -> None:
    files = found.own_files()
    is_adapter = discovery.is_adapter(found, files)
    config = ADAPTER_CONFIG if is_adapter else CONFIG
    files = side_files.completed(files, [*found.homes[1:], *filter(None, [base])], config)
    missing_code, beside = side_files.absent_code(files), Report("")
    check_side_files.check(files, beside)
    if not beside.ok and not missing_code:
        report.remedy = (
            f"The weights in {found.place} can be read, but the model needs more. {beside.problems[0].message}"
        )
        report.remedy += " Copy that again from where it was saved."
        return
    source = found.place if found.place.is_dir() else found.stage or found.folder
    if found.place.is_file() and source == folder and any(map(discovery.number_of, folder.iterdir())):
        source = found.place  # and no checkpoint beside it
    command = ["hfsavefix", "recover", str(source), str(folder.with_name(folder.name + "-recovered"))]
    report.remedy = f"The weights are in {found.place} ({found.kind}). To recover them"
    if found.folder != folder and discovery.number_of(found.folder):
        report.remedy = f"Take {found.folder.name}, the latest with complete weights. {report.remedy}"
    if config not in files or missing_code:
        command += ["--base", "BASE"]
        report.remedy += ", with BASE " + (f"a folder with its {config}" if is_adapter else "the model you fine-tuned")
    elif base:
        command += ["--base", str(base.absolute())]
    report.command = shlex.join(command)
    report.remedy += ":"
