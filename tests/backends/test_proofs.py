"""A backend proves its offsets at each save. If they are wrong, the library gathers, and the save is still right."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from support import assert_same_tensors, named, refusal, warnings_in
from test_parallel import AUTO_EP, AUTO_TP, PACKED_AUTO_TP, distributed

import hfsavefix
from hfsavefix.model import tensors
from hfsavefix.saving import proving
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup


def plant_a_wrong_offset():
    """Every chunk is taken to lie as far from the end as it does from the start, so they still tile the tensor."""
    check = tensors.Cut.__post_init__

    def mirror(cut):
        def mirrored(chunk):
            offsets = (size - first - length for size, first, length in zip(cut.shape, chunk.offsets, chunk.sizes))
            return dataclasses.replace(chunk, offsets=tuple(offsets))

        object.__setattr__(cut, "chunks", tuple(map(mirrored, cut.chunks)))
        check(cut)

    tensors.Cut.__post_init__ = mirror
    tensors.cut_evenly.cache_clear()


def save_with_a_wrong_offset(setup, base):
    hfsavefix.apply()
    trainer = training.cut(setup, base)
    random_state = torch.get_rng_state()
    trainer.save_model("saved")
    assert torch.equal(random_state, torch.get_rng_state())
    print("planted", flush=True)
    plant_a_wrong_offset()
    trainer.save_model("gathered")
    with torch.inference_mode():
        trainer.save_model("again")
    if setup.backend == "fsdp2":
        trainer.model.save_pretrained("given", state_dict={n: t * 1 for n, t in trainer.model.state_dict().items()})
    proving.proven = lambda request: request
    trainer.save_model("unproven")
    trainer.model_wrapped(**models.batch(setup.model)).loss.backward()  # it can still train


SETUPS = named(
    {"fsdp1": Setup("fsdp1", model="tied"), "zero3": Setup("zero3", model="tied")},
    {
        "fsdp1, flat parameters, three ranks": Setup("fsdp1", 3, fsdp={"use_orig_params": "false"}),
        "fsdp2": Setup("fsdp2"),
        "tensor, packed": distributed("phi3", tp_size=2),
        "AutoTP": Setup("zero1", deepspeed=AUTO_TP),
        "AutoTP, packed": Setup("zero1", model="phi3", deepspeed=PACKED_AUTO_TP),
    },
)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.stacks("4.39", cases=["fsdp1", "zero3", "fsdp2", "tensor, packed", "AutoTP", "AutoTP, packed"])
def test_a_wrong_offset_fails_the_proof_and_the_save_is_still_right(lab, setup):
    before, _, after = lab.run(save_with_a_wrong_offset, setup).logs[0].partition("planted")
    (warning,) = warnings_in(after)
    assert "not where hfsavefix expects them" in warning and not warnings_in(before)
    for folder in ("gathered", "again", *["given"] * (setup.backend == "fsdp2")):
        assert_same_tensors(lab.folder / folder, lab.folder / "saved")
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_same_tensors(lab.folder / "unproven", lab.folder / "saved")


def save_on_each_node_with_a_wrong_offset(setup, base):
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    trainer, offloaded, to_cpu = training.cut(setup, base, save_on_each_node=True), [], FlatParamHandle.to_cpu
    hfsavefix.save(trainer, "saved")
    plant_a_wrong_offset()
    FlatParamHandle.to_cpu = lambda handle: offloaded.append(handle) or to_cpu(handle)
    hfsavefix.save(trainer, f"disk-{dist.get_rank()}")
    return len(offloaded)


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_fsdp1_gathers_onto_one_host_even_if_several_publish(lab):
    assert lab.run(save_on_each_node_with_a_wrong_offset, Setup("fsdp1", ranks_per_node=1)).results == [3, 0]
    for folder in ("disk-0", "disk-1"):
        assert_same_tensors(lab.folder / folder, lab.folder / "saved")


def save_experts_with_a_wrong_offset(setup, base):
    hfsavefix.apply()
    trainer = training.cut(setup, base)
    plant_a_wrong_offset()
    return refusal(lambda: trainer.save_model("saved"))


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_experts_that_no_library_gathers_are_refused(lab):
    messages = lab.run(save_experts_with_a_wrong_offset, Setup("zero1", model="experts", deepspeed=AUTO_EP)).results
    assert all("AutoEP in this release" in message for message in messages)
    assert not (lab.folder / "saved/model.safetensors").exists()
