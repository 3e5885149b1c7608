"""What `check` found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    code: str  # stable, for scripts; docs/check-and-recover.md lists them
    message: str
    cause: str

    def __str__(self) -> str:
        return f"{self.message} Likely cause: {self.cause}"


@dataclass
class Report:
    path: str
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tensors: int = 0
    remedy: str | None = None
    command: str | None = None  # the command that recovers the model, if one does

    @property
    def ok(self) -> bool:
        return not self.problems

    def add(self, code: str, message: str, cause: str) -> None:
        self.problems.append(Problem(code, message, cause))

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        verdict = "loads as a complete model" if self.ok else "is NOT a sound, complete model"
        if self.ok and any(note.startswith("Skipped") for note in self.notes):
            verdict += ", as far as could be checked"
        lines = [f"{self.path} {verdict}."]
        for problem in self.problems:
            lines += ["", f"Problem: {problem.message}", f"Likely cause: {problem.cause}"]
        if self.remedy:
            lines += ["", self.remedy, *([f"  {self.command}"] if self.command else [])]
        return "\n".join(lines + [""] * bool(self.notes) + [f"Note: {note}" for note in self.notes])
