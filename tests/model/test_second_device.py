"""Saves, checkpoints and resumes on a device that is not the CPU, with and without it as torch's default."""

import pytest
import torch
import torch.distributed as dist
import transformers
from support import assert_same_tensors, second_device, tensors, version, warnings_in
from support.second_device import DEVICE, NAME

import hfsavefix
from hfsavefix.model import arena, fetching
from hfsavefix.ranks import transport
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import harness, models, resuming
from hfsavefix.selftest.setups import Setup

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("second device"),
    pytest.mark.skipif(version("torch") < (2, 13) or version("transformers") < (5,), reason="needs the newest stack"),
]
AS_DEFAULT = pytest.mark.parametrize("is_default", [False, True], ids=["named", "default"])


@pytest.fixture(scope="module")
def library(launcher, workspace):
    run = launcher.call("support.second_device:build", workspace, timeout=600, where=workspace)
    return run.checked().results[0]


def sharded(base):
    """Matrices are cut by rows and by columns in turn. The rest is whole."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    mesh, model = DeviceMesh.from_group(dist.group.WORLD, NAME), models.load(base, "full").to(DEVICE)
    matrices = [
        (module, name, p) for module in model.modules() for name, p in module._parameters.items() if p is not None
    ]
    for number, (module, name, whole) in enumerate(each for each in matrices if each[2].dim() > 1):
        copies = DTensor.from_local(whole.detach(), mesh, [Replicate()], run_check=False)
        module._parameters[name] = torch.nn.Parameter(copies.redistribute(placements=[Shard(number % 2)]))
    return model


def transfer(setup, base, library, is_default, planted=None):
    second_device.start(library)
    model, planning.BATCH_BYTES = sharded(base), 3000
    if is_default:
        torch.set_default_device(DEVICE)
    if planted == "a CPU buffer":
        fetching.Arena = lambda blocks, size, *_, **__: arena.Arena(blocks, size)
    elif planted == "no set_device":
        transport.on_this_device = lambda action: action
    elif planted == "no wait":
        second_device.Event.synchronize = lambda _: None
    torch.distributed.batch_isend_irecv = None  # each peer would cost an NCCL writer memory
    hfsavefix.save(model, "saved")
    hfsavefix.save(model, "spread", dtype="bfloat16", writers=2, max_shard_size="9KB")


@AS_DEFAULT
@pytest.mark.parametrize("model", ["llama", "experts"])
def test_the_transfers(lab, library, is_default, model):
    setup = Setup("ddp", 3, model=model)
    assert not warnings_in(lab.run(transfer, setup, library=library, is_default=is_default).logs[0])
    halved = {name: tensor.bfloat16() for name, tensor in tensors(lab.base(setup)).items()}
    assert_same_tensors(lab.folder / "saved", lab.base(setup))
    torch.testing.assert_close(tensors(lab.folder / "spread"), halved, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("planted", "sign"),
    [("a CPU buffer", "given a CPU tensor"), ("no set_device", "not set its device"), ("no wait", "do not make up")],
)
def test_a_planted_fault_is_caught(lab, library, planted, sign):
    run = lab.start(transfer, Setup("ddp"), library=library, is_default=False, planted=planted, timeout=60)
    assert any(run.codes) and sign in run.logs[0]


def train(setup, base, library, is_default, resumes):
    second_device.start(library)
    harness.on_gpus = setup.ranks == 1  # accelerate takes ranks for the CPU's or none, but honours their device
    hfsavefix.apply()
    model = models.load(base, "full", experts_implementation="eager", attn_implementation="eager")
    unpinned = {"ddp_find_unused_parameters": False}
    trainer = resuming.build(setup, base, model=model, train_sampling_strategy="sequential", **unpinned)
    assert trainer.model.device.type == NAME and trainer.args.world_size == setup.ranks
    if is_default:
        torch.set_default_device(DEVICE)
    trainer.train("run/checkpoint-4" if resumes else None)
    trainer.save_model("resumed" if resumes else "through")
    live = {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}
    trainer.accelerator.wait_for_everyone()
    torch.set_default_device(None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("resumed" if resumes else "through")
    torch.testing.assert_close(loaded.state_dict(), live, atol=0, rtol=0)


@AS_DEFAULT
@pytest.mark.parametrize(
    "setup", [Setup("single", 1, model="mixtral"), Setup("ddp", model="mixtral")], ids=["single", "ddp"]
)
def test_a_checkpoint_and_a_resume(lab, library, is_default, setup):
    for resumes in (False, True):
        lab.run(train, setup, library=library, is_default=is_default, resumes=resumes)
    assert_same_tensors(lab.folder / "resumed", lab.folder / "through")
    assert hfsavefix.check(lab.folder / "run").resumable
