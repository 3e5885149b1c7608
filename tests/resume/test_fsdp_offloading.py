"""FSDP1's sharded optimizer is loaded with accelerate's configs, which keep its copies off the GPU."""

import pytest
import torch.distributed.checkpoint as dcp
from support import moves
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import hfsavefix
from hfsavefix.selftest.setups import Setup


def resume_and_watch_the_load(setup, base):
    hfsavefix.apply()
    moves.build(setup, base, max_steps=1, save_strategy="steps", save_steps=1).train()
    trainer, load, offloads = moves.build(setup, base, max_steps=2), dcp.load, []

    def watched(state_dict, **settings):
        if "optimizer" in state_dict:
            offloads.append(FSDP.get_state_dict_type(trainer.model_wrapped).state_dict_config.offload_to_cpu)
        return load(state_dict, **settings)

    dcp.load = watched
    trainer.train(True)
    return offloads, trainer.accelerator.state.fsdp_plugin.state_dict_config.offload_to_cpu


@pytest.mark.slow
def test_the_load_offloads_as_accelerate_is_set_to(lab):
    assert lab.run(resume_and_watch_the_load, Setup("fsdp1")).results == [[[True], True]] * 2
