"""Draws the life of a one-process program: its starts, and what a person does to its folder between them.

`one_process_script` runs one start, and `one_process_verdicts` runs and judges the whole.
"""

import importlib.util
import random
from dataclasses import dataclass, fields

from support import TRANSFORMERS

MODELS = {"llama": 2, "tied": 2, "neox": 2, "qwen3-moe": 2, "llava": 2, "bert": 2, "t5": 1, "nn.Module": 1}
TUNINGS = {"full": 8, "lora": 4, "modules_to_save": 1, "unfrozen": 1, "resized": 1, "second lora": 2}
# With these, the script saves or loads in its own way.
OWN_WAYS = (
    "_save writes its own format",
    "save_model writes its own format",
    "_save writes the trained tensors alone",
    "state_dict and load_state_dict rename",
    "_save and load_state_dict rename",
)
OVERRIDES = (
    *OWN_WAYS,
    "_save adds a file",
    "_load_from_checkpoint notes its folder",
    "save_pretrained adds a file",
    "get_train_dataloader sets the batch",
)
OF_THE_MODEL = (*(name for name in OWN_WAYS if "load_state_dict" in name), "save_pretrained adds a file")
CALLBACKS = ("writes before Trainer", "writes pytorch_model.bin before Trainer", "writes after Trainer")
ODDITIES = ("an unhashable Trainer", "a TrainerState with more fields")
RESUMES = {"True": 5, "its path": 2, "the first path": 1, "get_last_checkpoint": 3}
FLAGS = ("another rate", "another batch", "another accumulation", "another batch and ignore_data_skip")
LOSSES = ("strips optimizer.pt", "strips scheduler.pt", "strips the weights")
CONVERSIONS = ("converts the weights to .bin", "converts the weights to shards", "renames the tensors")
MEDDLING = (
    *LOSSES,
    *CONVERSIONS,
    "strips rng_state.pth",
    "clears the log in trainer_state.json",
    "corrects trainer_state.json for another batch",
    "moves the folder",
    "copies the folder",
    "copies in another try's checkpoint",
    "deletes the last checkpoint",
    "adds notes to the checkpoints",
)
COPIES = ("pickles the Trainer", "deep-copies the Trainer")
SEQUELS = {
    "saves the config again": 3,
    **dict.fromkeys(COPIES, 1),
    "pickles functions": 1,
    "trains on and saves over it": 1,
    "trains on and saves elsewhere": 1,
    "saves shards over it": 1,
    "saves shards, then one file": 1,
    "merges and saves over it": 1,
    "merges and saves elsewhere": 1,
}
STEPS = 3


@dataclass(frozen=True)
class Start:
    """One process of a life."""

    name: str
    steps: int
    rate: float = 0.05
    folder: str = "run"
    killed_after: int | None = None
    saves: bool = False  # whether the script goes on after train()
    resume: str | None = None
    flags: str | None = None


@dataclass(frozen=True)
class Life:
    """A script that checkpoints at each step and then saves, and its history. Plain data, sent to each process."""

    model: str = "llama"
    tuning: str = "full"
    bits: int | None = None
    tokenizer: bool = False
    save_total_limit: int | None = None
    best_step: int | None = None  # for load_best_model_at_end
    save_only_model: bool = False
    accumulation: int = 1
    override: str | None = None
    callback: str | None = None
    oddity: str | None = None
    during_training: str | None = None  # one of COPIES
    target: str = "."  # of the script's save, from output_dir
    own_files: bool = False  # the script keeps pytorch_model.bin and others there
    sequel: str | None = None  # what the script does after its save
    earlier_try: bool = False  # a longer run has used the folder
    killed: bool = False  # the first start is, after its second checkpoint
    meddling: str | None = None  # what a person does before the second start
    second: str | None = None  # "afresh", or one of RESUMES
    second_steps: int = STEPS
    flags: str | None = None  # that the second start changes

    def __str__(self):
        drawn = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Life({', '.join(f'{name}={getattr(self, name)!r}' for name in drawn)})"

    @property
    def starts(self):
        starts = [Start("earlier try", STEPS + 1, rate=0.03)] if self.earlier_try else []
        starts.append(Start("first", STEPS, killed_after=2 if self.killed else None, saves=True))
        if self.meddling == "copies in another try's checkpoint":
            starts.append(Start("another try", STEPS + 1, rate=0.03, folder="other"))
        if self.second:
            second = {
                "folder": "moved" if self.meddling in ("moves the folder", "copies the folder") else "run",
                "rate": 0.02 if self.flags == "another rate" or not self.resumes else 0.05,
                "resume": self.second if self.resumes else None,
            }
            starts.append(Start("second", self.second_steps, saves=True, flags=self.flags, **second))
        return starts

    @property
    def resumes(self):
        return self.second in RESUMES

    @property
    def has_own_way(self):
        return self.override in OWN_WAYS

    @property
    def resumes_exactly(self):
        """Whether the second start should train as an unbroken run would."""
        changes_training = (
            *LOSSES,
            "renames the tensors",
            "strips rng_state.pth",
            "corrects trainer_state.json for another batch",
            "copies in another try's checkpoint",
        )
        is_changed = self.save_only_model or self.flags or self.meddling in changes_training
        return self.resumes and not is_changed

    def unavailable(self):
        """Why this cannot run on the installed packages, if it cannot."""
        if self.model == "qwen3-moe" and TRANSFORMERS < (4, 51):
            return "needs transformers 4.51"
        if self.bits and not importlib.util.find_spec("bitsandbytes"):
            return "needs bitsandbytes"
        return None


def draw(seed):
    """The same life for a seed, whatever is installed."""
    chance = random.Random(f"life {seed}")

    def pick(weights):
        return chance.choices(list(weights), list(weights.values()))[0]

    def maybe(share, choices):
        weights = choices if isinstance(choices, dict) else dict.fromkeys(choices, 1)
        return pick(weights) if chance.random() < share else None

    # These stay, so that a choice with many rules is drawn as often as its weight.
    second = maybe(0.7, {"afresh": 3, **RESUMES})
    meddling = second and maybe(0.3 if second == "afresh" else 0.75, {**dict.fromkeys(MEDDLING, 1), LOSSES[0]: 2})
    while True:
        life = Life(
            model=pick(MODELS),
            tuning=pick(TUNINGS),
            bits=maybe(0.35, (4, 8)),
            tokenizer=chance.random() < 0.2,
            save_total_limit=maybe(0.4, (1, 2)),
            best_step=maybe(0.25, (1, 2)),
            save_only_model=chance.random() < 0.12,
            accumulation=pick({1: 3, 2: 1}),
            override=maybe(0.4, OVERRIDES),
            callback=maybe(0.3, CALLBACKS),
            oddity=maybe(0.1, ODDITIES),
            during_training=maybe(0.08, COPIES),
            target=pick({".": 2, "final": 1}),
            own_files=chance.random() < 0.2,
            sequel=maybe(0.6, SEQUELS),
            earlier_try=chance.random() < 0.1,
            killed=bool(second) and chance.random() < 0.7,
            meddling=meddling,
            second=second,
            second_steps=pick({STEPS - 1: 1, STEPS: 3, STEPS + 2: 2}) if second else STEPS,
            flags=second and maybe(0.25, FLAGS),
        )
        if _is_sensible(life):
            return life


def _is_sensible(life):
    """False for lives that cannot be written down, that fail before they save, or in which a choice has no effect."""
    is_full, is_module = life.tuning == "full", life.model == "nn.Module"
    sequel, meddling = life.sequel or "", life.meddling
    flaws = [
        # Trainer refuses a quantized model without an adapter, and merging into one rounds.
        life.bits and (is_full or is_module or life.tuning == "second lora" or "merges" in sequel),
        is_module and (life.tuning == "resized" or life.override == "save_pretrained adds a file"),
        is_module and any(word in sequel for word in ("config", "shards", "merges")),
        "shards" in sequel and not is_full,
        "merges" in sequel and is_full,
        life.has_own_way and any(word in sequel for word in ("shards", "merges")),
        life.has_own_way and meddling in (*CONVERSIONS, "strips the weights"),
        life.override in OF_THE_MODEL and not is_full,
        # Upstream finds ties and renames by the tensors' usual names.
        life.override == "state_dict and load_state_dict rename" and life.model not in ("llama", "bert", "nn.Module"),
        # Trainer would load that file in place of an adapter.
        life.callback == "writes pytorch_model.bin before Trainer" and (not is_full or meddling in CONVERSIONS),
        life.callback == "writes pytorch_model.bin before Trainer" and meddling == "strips the weights",
        meddling == "converts the weights to shards" and not is_full,
        life.save_only_model and meddling in ("strips optimizer.pt", "strips scheduler.pt", "strips rng_state.pth"),
        meddling == "deletes the last checkpoint" and life.save_total_limit == 1,
        meddling == "corrects trainer_state.json for another batch"
        and (life.flags != "another batch" or not life.killed or life.best_step),
        # Which run began later, or which checkpoint is the best, would be a matter of opinion.
        meddling == "copies in another try's checkpoint" and (life.earlier_try or life.best_step),
        meddling == "copies in another try's checkpoint" and life.resumes and life.second_steps <= STEPS,
        life.resumes and life.second_steps < STEPS,
        # Its checkpoints would be those of the run that came after the first.
        life.resumes and "trains on" in sequel and not life.killed,
        life.second == "the first path" and life.earlier_try,
    ]
    return not any(flaws)
