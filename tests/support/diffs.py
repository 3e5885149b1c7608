"""The series that fit the installed stack, and how to run what their patches and pull request texts contain."""

import contextlib
import inspect
import io
import os
import re
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
import transformers
from releases import CACHE, ROOT, key

import patches
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup, version

ON_NEURON = bool(version("optimum-neuron"))


def is_installed(series):
    distribution, release = series.split("/")
    digits = 3 if distribution == "optimum-neuron" else 2
    return version(distribution)[:digits] == key(release)[:digits] and (distribution == "optimum-neuron") == ON_NEURON


# Of two series for one minor release, the newer.
SERIES = list({s.split("/")[0]: s for s in sorted(patches.all_series(), key=key) if is_installed(s)}.values())
if not any(series.startswith(("transformers", "optimum")) for series in SERIES):
    SERIES = []
FIXES = {patches.fix_of(path) for series in SERIES for path in patches.patches_of(series)}

# Where each patch of a newest base has its test and its reproduction run.
SINGLE = Setup("single", ranks=1)
SETUPS = {
    "transformers/load-best": (SINGLE,) * 2,
    "transformers/load-best-unsaved-step": (SINGLE,) * 2,
    "transformers/resume-anywhere-optimizer-warning": (SINGLE,) * 2,
    "transformers/resume-anywhere-batch-warning": (SINGLE,) * 2,
    "transformers/ddp-unwrap": (SINGLE, Setup("ddp")),
    "transformers/fsdp-sharded-warning": (Setup("fsdp2"),) * 2,
    "transformers/zero3-gather-warning": (Setup("zero3"),) * 2,
    "transformers/fsdp-sharded": (Setup("fsdp2"),) * 2,
    "transformers/zero3-gather": (Setup("zero3"),) * 2,
    "transformers/xla-fsdp-train": (Setup("xla-fsdp"),) * 2,
    "transformers/xla-fsdp-load-best": (Setup("xla-fsdp"),) * 2,
    "transformers/xla-fsdp-clip": (Setup("xla-fsdp"),) * 2,
    "transformers/xla-fsdp-keys": (Setup("xla-spmd", ranks=1),) * 2,
    "transformers/xla-fsdp-gather": (Setup("xla-fsdp"),) * 2,
    "transformers/safe-write": (SINGLE,) * 2,
    "transformers/safe-checkpoint": (SINGLE,) * 2,
    "transformers/save-pretrained": (Setup("zero3"),) * 2,
    "accelerate/fsdp-compile-unwrap": (SINGLE,) * 2,
    "accelerate/fsdp-compile-keys": (Setup("fsdp1"),) * 2,
    "accelerate/fsdp-resume-optimizer": (Setup("fsdp1"),) * 2,
    "peft/fsdp-resume-adapter": (SINGLE, Setup("fsdp1")),
    "deepspeed/zero1-frozen": (Setup("zero1"),) * 2,
    "optimum-neuron/neuron-save": (Setup("neuron"),) * 2,
}
# What the added tests use of the imports that upstream's own test files already have.
IMPORTS = {
    "transformers": """
import os, tempfile, safetensors.torch, torch
from pathlib import Path
from torch import nn
from transformers import AutoModelForCausalLM, BertConfig, BertModel, Trainer, TrainingArguments
from transformers.testing_utils import CaptureLogger, TestCasePlus as Base, torch_device
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import SAFE_WEIGHTS_NAME, logging
from support.regression import get_regression_trainer
""",
    "accelerate": """
import torch
from accelerate.test_utils.training import RegressionModel
from accelerate.utils import extract_model_from_parallel
""",
    "peft": """
import platform, pytest, torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
""",
    "deepspeed": """
import deepspeed, torch
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn
""",
    "optimum-neuron": """
import torch_xla.core.xla_model as xm
from optimum.neuron.accelerate.utils.misc import create_patched_save_pretrained
from transformers import LlamaForCausalLM
is_trainium_test = lambda test: test  # upstream's would skip it
""",
}


def text_of(patch):
    return ROOT / "upstream_prs" / f"{patches.name_of(patch)}.md"


def is_for_submission(series):
    return series == max((s for s in patches.all_series() if s.split("/")[0] == series.split("/")[0]), key=key)


SUBMITTED = [patch for series in SERIES if is_for_submission(series) for patch in patches.patches_of(series)]


def tree(kind, series):
    worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    return CACHE / f"{kind}-{os.path.basename(sys.prefix)}-{worker}" / series


def with_its_needs(patch):
    """Accepts this patch and those that it needs, directly or not."""
    every = {patches.name_of(other): other for series in SERIES for other in patches.patches_of(series)}
    needed = [with_its_needs(every[name]) for name in patches.needs_of(patch)]
    return lambda other: other == patch or any(accepts(other) for accepts in needed)


def launcher_on(kind, chosen):
    """Ranks that import each base release with the patches that `chosen` accepts."""
    roots = [patches.checkout(s, tree(kind, s), list(filter(chosen, patches.patches_of(s)))) for s in SERIES]
    path = os.pathsep.join(map(str, [*roots, ROOT, ROOT / "tests"]))
    return contextlib.closing(Launcher(env={"PYTHONPATH": path}, preload=["pytest", "warm_up"]))


def run_its_test(launcher, patch, folder, scripts_of="patched"):
    """A test that only launches a script needs several GPUs, so the script's check is what runs."""
    added = {}
    for hunk in patches.hunks(patch):
        if hunk.file.startswith("tests/"):
            added.setdefault(hunk.file, []).extend(hunk.text("+"))
    setup, series = SETUPS[patches.name_of(patch)][0], f"{patch.parents[1].name}/{patch.parent.name}"
    for file, lines in added.items():
        for check in re.findall(r"^def (check_\w+)", "".join(lines), re.MULTILINE):
            script = tree(scripts_of, series) / file
            return launcher.call("support.diffs:run_check", folder, setup, timeout=60, script=script, check=check)
    (lines,) = added.values()
    code = textwrap.dedent("".join(lines))
    return launcher.call("support.diffs:run_test", folder, setup, imports=IMPORTS[series.split("/")[0]], code=code)


def stop_tracing():
    """Compiled models keep their wrappers, but skip seconds of work."""
    torch._dynamo.config.disable = True
    assert hasattr(torch.compile(torch.nn.Identity(), backend="eager"), "_orig_mod")


def run_without_tracing(setup, **arguments):
    from hfsavefix.selftest import scripts

    if setup.args.get("torch_compile"):
        stop_tracing()
    return scripts.run(setup, **arguments)


def use_the_cpu(setup):
    if setup.backend in ("ddp", "fsdp1", "fsdp2"):
        os.environ["ACCELERATE_USE_CPU"] = "true"
        post_init = transformers.TrainingArguments.__post_init__

        def on_the_cpu(args):
            args.use_cpu, args.ddp_backend = True, "gloo"
            post_init(args)

        transformers.TrainingArguments.__post_init__ = on_the_cpu


def run_check(setup, script, check):
    use_the_cpu(setup)
    function = runpy.run_path(script)[check]
    function(*["out" for _ in inspect.signature(function).parameters])


def run_test(setup, imports, code):
    names = {}
    exec(imports + code, names)
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    case = names["Base"]() if "Base" in names else None
    if case:
        case.get_auto_remove_tmp_dir = lambda: tempfile.mkdtemp(dir=".")  # its own looks for the repository
    test(*[case if name == "self" else Path.cwd() for name in inspect.signature(test).parameters])


def last_line_of(setup, code):
    """What a reproduction prints last, or its exception."""
    use_the_cpu(setup)
    names, output = {"__name__": "reproduction"}, io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            exec(code, names)
            names.get("main", lambda index: None)(0)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "".join(output.getvalue().splitlines()[-1:])
