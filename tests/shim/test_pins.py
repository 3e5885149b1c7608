"""Fingerprints, the route for unknown code, and that no fix id lacks one of its parts."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pins as generator
import pytest
import transformers
from releases import ROOT
from support import FULL, SINGLE, Lab, diffs, named, trained, warnings_in

import hfsavefix
import patches
from hfsavefix.formats import fingerprints
from hfsavefix.selftest import training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.scenarios import SCENARIOS
from hfsavefix.selftest.setups import Setup
from hfsavefix.shim import pins
from hfsavefix.shim.fixes import FIXES, pinned

SOURCE = '''
class Trainer:
    def save_model(self, output_dir=None, *, flag=u"x"):
        text = """
not indented"""
        count: int = 1  # a comment
        return f"{output_dir!r:>{count}} and {text}", [x async for x in (
    self)], lambda: ...

    def other(self):
        pass
'''


def test_only_behaviour_changes_a_fingerprint():
    original = fingerprints.fingerprint(SOURCE, "save_model")
    for old, new in [
        ("output_dir=None", "output_dir: 'str | None' = None"),
        ('flag=u"x"):', 'flag="x") -> None:\n        """A docstring."""'),
        ("count: int = 1  # a comment", "count = 1"),
        ("pass", "return 1"),
    ]:
        assert fingerprints.fingerprint(SOURCE.replace(old, new), "save_model") == original
    for old, new in [("= 1", "= 2"), ("not indented", "other"), ("lambda: ...", "lambda: 1"), ("=None", "=0")]:
        assert fingerprints.fingerprint(SOURCE.replace(old, new), "save_model") != original
    assert fingerprints.fingerprint(SOURCE, "missing") == fingerprints.ABSENT


@pytest.mark.slow
@pytest.mark.parametrize("minor", range(9, 14))
def test_fingerprints_are_equal_on_every_python(minor):
    candidates = [*Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")]
    if not candidates[0]:
        pytest.skip(f"Python 3.{minor} is not installed")
    functions = sorted({function for fix in FIXES for function in pinned(fix)})
    sources = [(fingerprints._source(fingerprints.file_of(f)), f.partition(":")[2]) for f in functions] + [
        (SOURCE, "save_model")
    ]
    code = "import json, sys; from hfsavefix.formats import fingerprints; "
    code += "print([fingerprints.fingerprint(*source) for source in json.load(sys.stdin)])"
    theirs = subprocess.run(
        [candidates[0], "-c", code], input=json.dumps(sources), cwd=ROOT, capture_output=True, text=True
    )
    assert theirs.stdout.strip() == str([fingerprints.fingerprint(*source) for source in sources]), theirs.stderr


def test_a_method_is_found_in_its_own_class():
    source = "".join(f"\nclass {name}:\n    def save(self):\n        return {name}\n" for name in ("First", "Second"))
    first, second = (fingerprints.fingerprint(source, f"{owner}.save") for owner in ("First", "Second"))
    assert first == fingerprints.fingerprint(source, "save") != second != fingerprints.ABSENT
    assert fingerprints.fingerprint(source + "\nclass Third:\n    pass\n", "Third.save") == fingerprints.ABSENT


@pytest.mark.stacks("4.39", "4.57")
def test_the_installed_stack_is_known():
    assert [function for fix in FIXES.keys() - {"neuron-save"} for function in pins.verdict(fix)[1]] == []


WITHOUT_A_DIFF = {"parallel-save"}  # no small change mends it


@pytest.mark.parametrize("fix", FIXES)
def test_each_fix_has_its_scenario_pin_and_patch(fix):
    assert any(scenario.fix == fix for scenario in SCENARIOS)
    assert all(pins._table()["known"][fix][function] for function in pinned(fix))
    assert f"`{fix}`" in (ROOT / "README.md").read_text()
    patched = {patches.fix_of(path) for series in patches.all_series() for path in patches.patches_of(series)}
    assert (fix in patched) == (fix not in WITHOUT_A_DIFF)


@pytest.mark.parametrize("series", patches.all_series())
def test_each_patch_is_listed_and_the_newest_have_a_test_and_a_text(series):
    assert patches.patches_of(series) == sorted((patches.PATCHES / series).glob("*.patch"))
    for patch in patches.patches_of(series):
        assert not re.search(r"^\+.*hfsavefix", patch.read_text(), re.MULTILINE)
        assert "Signed-off-by" not in patch.read_text()
        if diffs.is_for_submission(series):
            assert f"patches/{series}/{patch.name}" in diffs.text_of(patch).read_text()
            assert f"({patches.name_of(patch)}.md)" in (ROOT / "upstream_prs/README.md").read_text()
            edited = [hunk for hunk in patches.hunks(patch) if hunk.file.startswith("tests/")]
            assert any(re.search(r"^\s*def (test|check)_", line) for hunk in edited for line in hunk.text("+"))


def test_a_fix_knows_only_what_its_own_scenarios_passed_on():
    function = "transformers.trainer:Trainer.save_model"
    prints = dict.fromkeys(generator.functions_in("transformers"), "new")
    results = {scenario.fix: scenario.name for scenario in SCENARIOS}
    run = {"transformers": "9.0.0", "fixed": {results["ddp-unwrap"]: "right", results["fsdp-sharded"]: "crashes"}}
    known = generator.learnt({"transformers": {"9.0.0": prints}}, [run])
    assert [fix for fix in FIXES if "new" in known[fix].get(function, ())] == ["ddp-unwrap"]


@pytest.fixture(scope="module")
def edited_transformers(tmp_path_factory):
    copy = tmp_path_factory.mktemp("edited") / "transformers"
    shutil.copytree(Path(transformers.__file__).parent, copy)
    source = (copy / "trainer.py").read_text()
    line = "        if output_dir is None:\n            output_dir = self.args.output_dir\n\n        if is_torch_xla"
    assert source.count(line) == 1
    (copy / "trainer.py").write_text(source.replace(line, '        print("upstream saves")\n' + line))
    path = os.pathsep.join([str(copy.parent), str(ROOT)])
    with contextlib.closing(Launcher(env={"PYTHONPATH": path}, preload=["pytest"])) as launcher:
        yield launcher


def save_on_unknown_code(setup, base):
    with pytest.raises(hfsavefix.SaveError, match="save_model"):
        hfsavefix.apply(strict=True)
    hfsavefix.apply()
    assert hfsavefix.apply(max_shard_size="15KB")["fsdp-sharded"].state == "unknown code"
    trainer = trained(setup, base)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


UNKNOWN = {
    "fsdp sharded": (Setup("fsdp1"), "ours"),
    "fsdp full": (Setup("fsdp1", fsdp=FULL), "ours"),
    "zero3": (Setup("zero3"), "ours"),
    "zero3 lora": (Setup("zero3", tuning="lora"), None),
    "ddp": (Setup("ddp", wrap=("prepare",)), "upstream's"),
    "single": (SINGLE, "upstream's"),
}


@pytest.mark.xdist_group("unknown")
@pytest.mark.parametrize("case", named({}, UNKNOWN))
def test_unknown_code_gives_one_warning_and_a_complete_model(edited_transformers, workspace, tmp_path, case):
    setup, whose_files = case
    lab = Lab(edited_transformers, workspace, tmp_path)
    log = lab.run(save_on_unknown_code, setup).logs[0]
    assert len(warnings_in(log)) == 1 and log.count("upstream saves") == (whose_files == "upstream's")
    lab.assert_right(setup)
    names = os.listdir(tmp_path / "saved")
    assert ("model.safetensors.index.json" in names) == (whose_files == "ours")
    assert not [name for name in names if name.startswith(("_", "global_step", "latest"))]
