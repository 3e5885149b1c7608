"""Collects and prints what `check` found."""

from __future__ import annotations

import dataclasses
import importlib.util
from dataclasses import dataclass, field
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.formats.limits import TooLargeError


@dataclass(frozen=True)
class Problem:
    code: str  # stable, for scripts; docs/check-and-recover.md lists them
    message: str
    cause: str

    def __str__(self) -> str:
        return f"{self.message} Likely cause: {self.cause}"


@dataclass(frozen=True)
class Row:
    """One checkpoint in the table of a run."""

    name: str
    step: int
    state: str  # in words
    complete: bool  # nothing that this folder should have is missing or damaged, and it needs no other disk
    size: int  # in bytes
    backend: str | None  # None if it has no record
    ranks: int | None
    best: bool
    resumes: bool  # a resume takes this one

    def cells(self) -> list[str]:
        marks = [mark for mark, applies in (("resume", self.resumes), ("best", self.best)) if applies]
        facts = [self.name, str(self.step), _in_units(self.size), self.backend or "?", str(self.ranks or "?")]
        return [*facts, ", ".join(marks), self.state]


def _in_units(size: int) -> str:
    for unit, factor in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"


def _table(rows: list[Row]) -> list[str]:
    lines = [["Checkpoint", "Step", "Size", "Backend", "Ranks", "Taken as", "State"], *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]


@dataclass
class Report:
    path: str
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tensors: int = 0
    remedy: str | None = None
    command: str | None = None  # the command that recovers the model, if one does
    resumable: bool | None = None  # None: it is neither a checkpoint nor a run folder
    resume: str | None = None  # from which step, and what is missing from the torn checkpoints
    checkpoints: list[Row] = field(default_factory=list)  # the highest step first
    only_in_base: list[str] = field(default_factory=list)  # files and tensors that transformers can do without

    @property
    def ok(self) -> bool:
        return not self.problems

    def add(self, code: str, message: str, cause: str) -> None:
        if all(problem.message != message for problem in self.problems):
            self.problems.append(Problem(code, message, cause))

    def add_error(self, error: SaveError, code: str, cause: str) -> None:
        """Adds a reader's error as a problem. A file that is too large always gets the same code and cause."""
        if isinstance(error, TooLargeError):
            code, cause = "too-large", "the file was overwritten, or edited by hand."
        self.add(code, str(error), cause)

    def skip(self, what: str, reason: object) -> None:
        if (note := f"Skipped {what}: {str(reason).rstrip('.')}.") not in self.notes:
            self.notes.append(note)

    def has(self, purpose: str, *packages: str) -> bool:
        """Returns whether these are installed. If not, the check that needs them is noted as skipped."""
        absent = [package for package in packages if importlib.util.find_spec(package) is None]
        if absent:
            self.skip(purpose, f"{absent[0]} is not installed")
        return not absent

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        verdict = "loads as a complete model" if self.ok else "will not load as the trained model"
        if self.ok and self.only_in_base:
            verdict = "loads as the trained model, but does not have all that its base has"
        elif self.ok and any(note.startswith("Skipped") for note in self.notes):
            verdict = "has no problems, as far as could be checked"
        elif {problem.code for problem in self.problems} in ({"unknown-format"}, {"no-base"}, {"unreadable"}):
            verdict = "could not be checked"
        lines = [f"{self.path} {verdict}."]
        for problem in self.problems:
            lines += ["", f"Problem: {problem.message}", f"Likely cause: {problem.cause}"]
        if self.remedy:
            lines += ["", self.remedy]
            if self.command:
                lines.append(f"  {self.command}")
        if self.checkpoints:
            lines += ["", *_table(self.checkpoints)]
        if self.resume:
            lines += ["", self.resume]
        if self.notes:
            lines += ["", *(f"Note: {note}" for note in self.notes)]
        return "\n".join(lines)
