"""Draws whole training programs from a seed. `two_rank_script` runs one, and `two_rank_verdicts` judges it."""

import random
from dataclasses import dataclass

from hfsavefix.selftest.setups import Setup
from hfsavefix.selftest.training import STEPS
from support import FULL, GATHER, TRANSFORMERS

BACKENDS = {
    "DDP": {"backend": "ddp"},
    "FSDP1 full": {"backend": "fsdp1", "fsdp": FULL},
    "FSDP1 sharded": {"backend": "fsdp1"},
    "FSDP2 full": {"backend": "fsdp2", "fsdp": FULL},
    "FSDP2 sharded": {"backend": "fsdp2"},
    "ZeRO-2": {"backend": "zero2"},
    "ZeRO-3": {"backend": "zero3"},
    "ZeRO-3 gathering": {"backend": "zero3", "zero": GATHER},
    "tensor parallel": {"backend": "distributed", "model": "even", "parallel": {"tp_size": 2}},
}
CALLS = {"save_model": 4, "checkpoints": 3, "export": 1, "second Trainer": 1, "_save": 2, "save_pretrained": 7}
# Each override, and the file that it writes by hand into the folder.
OVERRIDES = {
    "_save copies a file from beside the folder": "args.json",
    "_save writes a file for each rank": "rank-0.txt",
    "_save writes a head": "head.safetensors",
    "_save records its folder": None,
    "_save calls save_pretrained itself": None,
    "save_pretrained writes a note": "note.txt",
}


@dataclass(frozen=True)
class Program:
    """Two ranks train for two steps, and save. Plain data, sent to each rank."""

    backend: str
    call: str  # "export" is an override of _save_checkpoint that also calls save_model
    tuning: str = "full"
    folder: str = "run/final"
    state_dict: str | None = None  # whose is passed: the "model"'s own, or what the "accelerator" gathers
    edit: str | None = None  # of that state dict: earlier, cast, added, dropped
    max_shard_size: int | None = None
    is_main_process: bool = False  # whether that argument is passed
    save_only_model: bool = False
    save_total_limit: int | None = None
    callers: str = "all ranks"  # or "two branches", "rank 0 alone"
    place: str = "script"  # or "on_step_end" of the first step, "on_train_end", "loop"
    late_rank: int = 0
    lateness: float = 0
    override: str | None = None
    holds: str | None = None  # in the folder, beforehand: user's files, single file, shards, adapter
    private: bool = False  # those files have mode 0600

    def __str__(self):
        arguments = {
            repr(self.folder): self.place != "loop",
            f"state_dict={self.state_dict}'s" + (f" ({self.edit})" if self.edit else ""): self.state_dict,
            f"max_shard_size={self.max_shard_size}": self.max_shard_size,
            "is_main_process": self.is_main_process,
            "save_only_model": self.save_only_model,
            f"save_total_limit={self.save_total_limit}": self.save_total_limit,
        }
        parts = [
            f"{self.backend}, {self.tuning}",
            f"{self.call}({', '.join(text for text, given in arguments.items() if given)})",
            f"{self.callers} in {self.place}",
            self.lateness and f"rank {self.late_rank} is {self.lateness} s late",
            self.override,
            self.holds and f"over {self.holds}" + (" of mode 0600" if self.private else ""),
        ]
        return "; ".join(filter(None, parts))

    @property
    def setup(self):
        return Setup(**BACKENDS[self.backend], tuning=self.tuning)

    @property
    def is_sharded(self):
        return self.backend not in ("DDP", "ZeRO-2")

    @property
    def calling_ranks(self):
        return [0] if self.callers == "rank 0 alone" else [0, 1]

    @property
    def checkpoints(self):
        """The step of each checkpoint that is written, by its folder."""
        return {f"run/checkpoint-{step}": step for step in range(1, STEPS + 1) if self.place == "loop"}

    @property
    def targets(self):
        """The step whose weights each folder is given."""
        if self.place != "loop":
            return {self.folder: 1 if self.place == "on_step_end" or self.edit == "earlier" else STEPS}
        exports = {f"run/export-{step}": step for step in self.checkpoints.values() if self.call == "export"}
        return {**self.checkpoints, **exports}

    def unavailable(self):
        """Why this cannot run on the installed packages, if it cannot."""
        every_rank_writes = self.call == "_save" or (self.call == "save_pretrained" and self.tuning == "full")
        if every_rank_writes and self.callers != "rank 0 alone" and TRANSFORMERS < (5, 23):
            return "the ranks would race to write one file before transformers 5.23"
        return self.setup.unavailable()


def draw(seed):
    """The same program for a seed, whatever is installed."""
    chance = random.Random(seed)

    def pick(weights):
        return chance.choices(list(weights), list(weights.values()))[0]

    backend, call = pick({**dict.fromkeys(BACKENDS, 1), "tensor parallel": 2}), pick(CALLS)
    while True:  # the backend and the call stay, so that those with many rules are drawn as often as their weight
        program = _draw_details(backend, call, pick)
        if _is_sensible(program):
            return program


def _draw_details(backend, call, pick):
    holds = pick({None: 3, "user's files": 1, "single file": 2, "shards": 2, "adapter": 2})
    details = {
        "tuning": pick({"full": 2, "lora": 1}),
        "late_rank": pick({0: 1, 1: 2}),
        "lateness": pick({0: 36, 0.5: 13, 4: 1}),
        "override": pick({None: 5, **dict.fromkeys(OVERRIDES, 1)}),
        "holds": holds,
        "private": bool(holds) and pick({False: 3, True: 1}),
    }
    if call in ("checkpoints", "export"):
        details["place"] = "loop"
        details["folder"] = f"run/{'export' if call == 'export' else 'checkpoint'}-{STEPS}"
        details["save_only_model"] = pick({False: 2, True: 1})
        details["save_total_limit"] = pick({None: 1, 1: 1})
    else:
        details["place"] = pick({"script": 3, "on_step_end": 1, "on_train_end": 1})
        details["folder"] = pick({"run/final": 3, "run": 1})
        details["callers"] = pick({"all ranks": 3, "two branches": 2, "rank 0 alone": 2})
    if call in ("_save", "save_pretrained"):
        details["state_dict"] = pick({None: 2, "model": 2, "accelerator": 3})
    if details.get("state_dict"):
        details["edit"] = pick({None: 3, "earlier": 2, "cast": 1, "added": 1, "dropped": 1})
    if call == "save_pretrained":
        details["max_shard_size"] = pick({None: 2, 10_000: 1})
        details["is_main_process"] = pick({False: 1, True: 1})
    return Program(backend, call, **details)


def _is_sensible(program):
    """False for programs that race, that fail before they save, or in which a choice would have no effect."""
    is_lora, is_alone = program.tuning == "lora", program.callers == "rank 0 alone"
    has_trainers_override = (program.override or "").startswith("_save")
    other_tunings_files = ("single file", "shards") if is_lora else ("adapter",)
    flaws = [
        # PEFT writes on every rank that is not told otherwise.
        is_lora and program.call == "save_pretrained" and not (is_alone or program.is_main_process),
        # The lone rank's gather would pair up with the other's next step.
        is_alone and program.is_sharded and program.place == "on_step_end" and program.state_dict != "accelerator",
        # accelerate refuses to gather, Trainer refuses the arguments, and a ShardedTensor cannot be edited.
        program.backend == "ZeRO-3" and program.state_dict == "accelerator",
        program.backend.endswith("sharded") and program.save_only_model,
        program.backend.startswith("FSDP1") and program.state_dict == "model" and program.edit,
        # Rotation goes by file times, and would take the folder that was prepared.
        program.save_total_limit and program.holds,
        # What a checkpoint's folder holds comes from an earlier run of the same script.
        program.call == "checkpoints" and program.holds in other_tunings_files,
        program.call == "second Trainer" and program.place == "script",
        program.call == "save_pretrained" and has_trainers_override,
        program.edit == "earlier" and program.place == "on_step_end",
        is_lora and (program.max_shard_size or program.edit in ("added", "dropped")),
        is_alone and program.lateness and program.late_rank == 1,
    ]
    return not any(flaws)
