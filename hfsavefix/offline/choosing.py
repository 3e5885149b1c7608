"""Chooses among the saves in a run folder: the latest run's highest complete step. File times play no part."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from hfsavefix.checkpoints import checkpoint
from hfsavefix.checkpoints.choosing import Purpose, Request, choose, last_first
from hfsavefix.checkpoints.record import model_in
from hfsavefix.errors import SaveError, UnknownFormatError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.offline import discovery, interrupted, records, rivals
from hfsavefix.offline.discovery import Found, NoWeightsError
from hfsavefix.storage import staging, verify

Fetch = Callable[[Path], None]  # downloads a save's files into its folder, just before they are read


class UnknownStepError(SaveError):
    """The folder's own model does not record its step, so a checkpoint beside it may be earlier or later."""

    def __init__(self, own: Found, last: Found) -> None:
        why = f"{own.place} does not record its step, and is not a copy of {last.place}"
        super().__init__(rivals.ask_to_choose(why, own.place, last.place))
        self.own, self.last = own, last


def find(
    path: Path,
    base: Path | None = None,
    thorough: bool = True,
    skip_own_files: bool = False,
    fetch: Fetch | None = None,
) -> Found:
    """Returns the best weights at or below `path`. Unless `thorough`, a final model's values are not read."""
    if path.is_file():
        return discovery.in_file(path)
    if not path.is_dir():
        raise NoWeightsError(f"{path} does not exist.")
    search = _Search(path, base, thorough, skip_own_files, fetch)
    found = search.best()
    if found is None:
        raise NoWeightsError(
            " ".join(search.remarks) or f"{path} holds no weights, in any layout that hfsavefix knows."
        )
    found.passed_over = list(dict.fromkeys(search.remarks))
    return found


def best_checkpoint(path: Path) -> Path:
    """The one that the run in `path`, or the checkpoint at `path`, records as its best."""
    is_checkpoint = checkpoints.is_checkpoint(path)
    held = [checkpoint.read(path)] if is_checkpoint else last_first(checkpoint.read_all(path))[0]
    name = best_among(held)
    if name is None:
        raise SaveError(f"{path} records no best checkpoint; a run needs metric_for_best_model. Leave out --best.")
    best = (path.parent if is_checkpoint else path) / name
    if not best.is_dir():
        raise SaveError(f"The best checkpoint, {best}, is gone. Leave out --best, or name another checkpoint.")
    return best


def best_among(held: list[checkpoint.Checkpoint]) -> str | None:
    """Returns the name of the best checkpoint, by the first of these that records one."""
    finite_first = sorted(held, key=lambda each: not each.is_finite)
    return next(filter(None, (each.best() for each in finite_first if each.is_finished)), None)


class _Search:
    def __init__(
        self, path: Path, base: Path | None, thorough: bool, skip_own_files: bool, fetch: Fetch | None
    ) -> None:
        self.path, self.base, self.thorough, self.skip_own_files = path, base, thorough, skip_own_files
        self.fetch = fetch
        self.remarks: list[str] = []
        self.stages = list(filter(None, map(staging.sealed_in, staging.stages_in(path))))
        run = checkpoints.run_folder(path)
        numbered = {child: number for child in run.iterdir() if (number := discovery.number_of(child))}
        held = checkpoint.read_all(run)
        choice = choose(held, Request(Purpose.RECOVER))
        self.latest = choice.checkpoint
        self.has_diverged = bool(self.latest and self.latest.is_finite) and any(
            each.is_finished and not each.is_finite for each in last_first(held)[0]
        )
        # An unfinished one is looked into later, which says more.
        skipped = {each.path: why for each, why in choice.skipped.items() if each.is_finished}
        higher = [each.path for each in held if self.latest is None or each.step > self.latest.step]
        self.remarks += [f"{place} {skipped[place]}." for place in higher if place in skipped]
        numbered = {place: number for place, number in numbered.items() if place not in skipped}
        numbered |= {stage: (step, 2**31) for stage in self.stages if (step := records.step_in(stage)) is not None}
        highest_first = sorted(numbered, key=lambda place: (numbered[place], place), reverse=True)
        self.steps = {place: numbered[place][0] for place in highest_first if place.is_dir()}

    def best(self) -> Found | None:
        if discovery.number_of(self.path):  # all that is in a checkpoint is of one step
            return self._first_in(self.path)
        try:
            own = self._own()
        except UnknownFormatError as error:
            if not self.steps or any(discovery.sources_in(self.path)):
                raise
            own = None
            self.remarks.append(str(error))
        if own and (why := self._why_outdated(own)):
            self.remarks.append(f"{own.place} {why}.")
            own = None
        own_step = self._recorded_step(own) if own else None
        for step, found in self._numbered(own, own_step):
            if own and own_step is None:
                if not (self.thorough and rivals.are_equal(own.tensors, found.tensors)):
                    raise UnknownStepError(own, found)
                if found.stage is None:
                    break
            elif own:
                self.remarks.append(f"{own.place} is from step {own_step}, and {found.place} from step {step}.")
            return found
        if own and own.stage is None:
            self._require_unmixed(own_step)
        if own and (others := [place for place in self.steps if place not in (own.stage, own.place)]):
            self.remarks.append(f"{others[0]}, because {own.place} is the latest complete save.")
        return own

    def _why_outdated(self, own: Found) -> str | None:
        """Returns why the latest checkpoint is preferred to the folder's own model whatever their steps, if it is."""
        run = self.latest and self.latest.run
        if not run or own.stage or not records.describes(self.path, own.weight_files, deep=False):
            return None
        if run.earlier_model == model_in(self.path):
            return "was saved before the run last started"
        may_have_diverged = self.thorough and self.has_diverged
        if may_have_diverged and not all(verify.is_finite(weight.read()) for weight in own.tensors.values()):
            return "holds NaN or infinite weights"
        return None

    def _require_unmixed(self, own_step: int | None) -> None:
        """Raises if an interrupted save has moved only some of its subfolders into place."""
        for stage in self.stages:
            weights = [path for path in map(Path, records.listed(stage)) if folders.is_weight_file(path)]
            has_begun = not all((stage / path).exists() for path in weights)
            has_parts = has_begun and len({path.parent for path in weights}) > 1
            if has_parts and (own_step is None or (records.step_in(stage) or own_step) >= own_step):
                raise SaveError(
                    f"A save stopped while it was moving {stage} into place, so the subfolders of {self.path} may be "
                    "from different saves. Save again, or recover a checkpoint."
                )

    def _first_in(self, folder: Path) -> Found | None:
        if self.fetch:
            self.fetch(folder)
        for result in discovery.in_folder(folder, self.base, self.skip_own_files and folder == self.path):
            if isinstance(result, Found):
                return result
            self.remarks.append(result)
        return None

    def _own(self) -> Found | None:
        """Returns the save in the folder itself. One that stopped while publishing has some files in a stage."""
        for stage in sorted(self.stages, key=lambda stage: self.steps.get(stage, 0), reverse=True):
            if found := interrupted.completed(self.path, stage, self.thorough):
                return found
        own = self._first_in(self.path)
        for stage in self.stages:
            if stage not in self.steps and folders.entry_point(stage) and (found := self._first_in(stage)):
                # A later save of ours would have removed the stage. Another tool's would not.
                is_foreign = own and not records.describes(self.path, own.weight_files, deep=False)
                if own and is_foreign and not rivals.are_equal(own.tensors, found.tensors):
                    why = f"{found.place} does not record its step"
                    raise SaveError(rivals.ask_to_choose(why, own.place, found.place))
                return found
        if own is None or own.place in self.steps:
            return None
        for stage in self.stages:
            if not folders.entry_point(stage) and records.describes(stage, own.weight_files, self.thorough):
                own.stage = stage
        return own

    def _recorded_step(self, own: Found) -> int | None:
        record = own.stage or own.folder
        # Another tool may have saved since, with the same header.
        is_current = records.describes(record, own.weight_files, self.thorough and bool(self.steps))
        return records.step_in(record) if is_current else None

    def _numbered(self, own: Found | None, own_step: int | None) -> Iterator[tuple[int, Found]]:
        """Yields the complete saves that have a step, highest first, while they can be later than `own`."""
        for place, step in self.steps.items():
            # A stage was being published over the folder's own files, so it is the later of the same step.
            if own_step is not None and (step < own_step if place in self.stages else step <= own_step):
                return
            if own and place == own.stage:
                continue
            if place in self.stages and not folders.entry_point(place):
                continue
            if found := self._first_in(place):
                yield step, found
            elif not any(str(place) in remark for remark in self.remarks):
                self.remarks.append(f"{place} holds no weights.")
