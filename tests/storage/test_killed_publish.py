"""A killed save that changes more than weights leaves the old model, the new or none. `recover` completes it."""

# ruff: noqa: F811
import contextlib
from pathlib import Path

import peft
import pytest
import transformers
from support import snapshot
from support.model_folders import adapted, llama, logits, lora, shelf, trained  # noqa: F401
from test_publish import states_during

import hfsavefix
from hfsavefix.selftest import models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def with_adapters(base, version, names):
    model = adapted(base, lora(lora_alpha=8 * version), names[0])
    for name in names[1:]:
        model.add_adapter(name, lora(lora_alpha=8 * version))
    return trained(model.requires_grad_(False).apply(unfreeze_lora), version)


def unfreeze_lora(module):
    for name in ("lora_A", "lora_B"):
        if hasattr(module, name):
            getattr(module, name).requires_grad_(True)


def full(base, version):
    return llama(version, rms_norm_eps=version / 10)


KINDS = {
    "shards": (full, {"max_shard_size": "25KB"}),
    "full": (full, {}),
    "two adapters": (lambda base, version: with_adapters(base, version, ["default", "second"]), {}),
    "named adapter": (lambda base, version: with_adapters(base, version, ["mine"]), {}),
}


def published(folder):
    return frozenset(item for item in snapshot(folder).items() if not item[0].startswith(("_stage", "_lock")))


def answers(folder, base, below):
    """Of each model in the folder that stock libraries load."""
    found = []
    for place in filter(Path.is_dir, (folder, *(folder / name for name in below))):
        is_adapter = (place / "adapter_config.json").exists()
        with contextlib.suppress(OSError, ValueError):
            model = transformers.AutoModelForCausalLM.from_pretrained(base if is_adapter else place)
            model = peft.PeftModel.from_pretrained(model, place, local_files_only=True) if is_adapter else model
            stop = transformers.AutoTokenizer.from_pretrained(folder).eos_token
            found.append((stop, tuple(logits(model).flatten().tolist())))
    return set(found)


@pytest.mark.parametrize(
    ("old", "new"), [*((kind, kind) for kind in KINDS if kind != "full"), ("two adapters", "full")]
)
def test_no_state_is_a_mix_and_recover_completes_each(shelf, tmp_path, monkeypatch, old, new):
    def save(kind, version):
        tokenizer, (build, options) = models.tokenizer(), KINDS[kind]
        tokenizer.eos_token = f"w{version}"
        hfsavefix.save(build(base, version), folder, processing_class=tokenizer, **options)

    base, folder = shelf / "single", tmp_path / "model"
    below = () if new == "full" else ("second", "mine")  # a full model leaves an adapter's subfolder alone
    save(old, 1)
    before = answers(folder, base, below)
    states = states_during(lambda: save(new, 2), folder, tmp_path, monkeypatch, hard_links=True)
    after = answers(folder, base, below)
    assert before and after and before.isdisjoint(after)
    gaps, sealed = 0, (state for state in states if list(state.glob("_stage*/model/hfsavefix.json")))
    for state in {published(state): state for state in sealed}.values():
        found = answers(state, base, below)
        assert found <= before or found <= after, state
        gaps += not found
        hfsavefix.recover(state, state / "recovered")
        assert answers(state / "recovered", base, below) in ([after, before] if found == before else [after]), state
    assert gaps
