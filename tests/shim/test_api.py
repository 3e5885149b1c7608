"""`apply`, `status`, `revert` and the command line."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers
import wrapt
from support import SINGLE, trained

import hfsavefix
from hfsavefix.selftest.setups import Setup
from hfsavefix.shim.fixes import FIXES


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300, **options)


def test_import_and_apply_load_neither_torch_nor_transformers():
    code = "import sys, hfsavefix; print(hfsavefix.apply()['ddp-unwrap'].state, end=' '); "
    code += "print({'torch', 'transformers'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "pending import set()"


@pytest.mark.slow
def test_apply_before_the_import():
    code = """
import hfsavefix
hfsavefix.apply()
from transformers import Trainer
import accelerate.accelerator, wrapt
assert isinstance(vars(Trainer)["save_model"], wrapt.FunctionWrapper)
assert not isinstance(accelerate.accelerator.extract_model_from_parallel.__wrapped__, wrapt.FunctionWrapper)
print(sorted({status.state for status in hfsavefix.status().values()}))
hfsavefix.revert()
assert not isinstance(accelerate.accelerator.extract_model_from_parallel, wrapt.FunctionWrapper)
"""
    result = python("-c", code)
    assert result.stdout.strip().endswith("['applied', 'not installed']"), result.stderr
    assert result.returncode == 0, result.stderr


def test_status_answers_without_torch(tmp_path):
    for package in (hfsavefix, wrapt):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    result = python("-S", "-m", "hfsavefix", "status", "--json", cwd=tmp_path)
    assert json.loads(result.stdout) == {
        fix: {"state": "not installed", "reason": "transformers is not installed"} for fix in FIXES
    }
    assert python("-S", "-m", "hfsavefix", "selftest", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize("first", ["", "import sys; sys.modules['zlib_ng'] = None"], ids=["zlib-ng", "without"])
def test_the_digest_is_the_standard_crc_32(first):
    code = "from hfsavefix.storage.manifest import Digest; d = Digest(b'1234'); d.update(b'56789'); print(d)"
    assert python("-c", f"{first}\n{code}").stdout.strip() == "cbf43926"


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"skip": ["fsdp"]}, "fsdp-sharded"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"max_shard_size": "big"}, "5GB"),
        ({"max_shard_size": 0}, "5GB"),
        ({"timeout": -1}, "seconds"),
        ({"timeout": "60"}, "seconds"),
        ({"save_at_end": "yes"}, "True or False"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, mentions):
    with pytest.raises(ValueError, match=mentions):
        hfsavefix.apply(**options)
    assert hfsavefix.status()["safe-write"].state == "not applied"


def apply_and_revert(setup, base):
    def is_fixed():
        shutil.rmtree("saved", ignore_errors=True)
        trainer.save_model("saved")
        return Path("saved/hfsavefix.json").exists()

    stock = dict(vars(transformers.Trainer))
    trainer = trained(setup, base)
    assert hfsavefix.apply() == hfsavefix.apply() == hfsavefix.status()
    assert vars(transformers.Trainer)["save_model"].__wrapped__ is stock["save_model"]
    assert is_fixed()
    hfsavefix.revert()
    assert all(vars(transformers.Trainer)[name] is value for name, value in stock.items())
    assert not is_fixed()

    assert hfsavefix.apply(skip="safe-write")["safe-write"] == ("not applied", "skipped")
    assert not is_fixed()

    hfsavefix.apply()
    ours = transformers.Trainer.save_model
    theirs = transformers.Trainer.save_model = lambda *args, **kwargs: ours(*args, **kwargs)
    assert is_fixed()
    hfsavefix.revert()
    assert transformers.Trainer.save_model is theirs and not is_fixed()
    hfsavefix.apply()
    assert transformers.Trainer.save_model is theirs and is_fixed()


@pytest.mark.slow
def test_apply_is_idempotent_and_revert_works_under_another_librarys_wrapper(lab):
    lab.run(apply_and_revert, SINGLE)


SCRIPT = """
import os, sys
from pathlib import Path
import beside_the_script
from hfsavefix.selftest import harness, training
from hfsavefix.selftest.setups import Setup

if __name__ == "__main__":
    assert sys.argv[2:] == ["--dtype", "the script's own"]
    setup, rank = Setup("fsdp1"), os.environ["TEST_RANK"]
    harness.start(setup, int(rank), Path.cwd(), False)
    trainer = training.build(setup, sys.argv[1])
    trainer.train()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    Path(f"{rank}.json").touch()
    harness.stop(setup, Path.cwd())
"""


@pytest.mark.slow
def test_run_fixes_an_unedited_script(lab):
    (lab.folder / "project").mkdir()
    (lab.folder / "project/train.py").write_text(SCRIPT)
    (lab.folder / "project/beside_the_script.py").touch()
    command = ["-m", "hfsavefix", "run", "--max-shard-size", "15KB", "project/train.py", lab.base(Setup("fsdp1"))]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", USE_TORCH_XLA="0")

    def run(rank):
        return python(*command, "--dtype", "the script's own", cwd=lab.folder, env={**env, "TEST_RANK": rank})

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(run, "01"))
    assert [done.returncode for done in runs] == [0, 0], runs[0].stderr[-3000:] + runs[1].stderr[-3000:]
    assert (lab.folder / "saved/model.safetensors.index.json").exists()
    lab.assert_right(Setup("fsdp1"))


@pytest.mark.parametrize("arguments", [[], ["nonsense"], ["run", "absent.py"], ["run", "--skip", "x", os.__file__]])
def test_wrong_usage_exits_with_2(arguments):
    result = python("-m", "hfsavefix", *arguments)
    assert result.returncode == 2 and "Traceback" not in result.stderr
