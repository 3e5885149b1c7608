"""A second device on the CPU, with some of CUDA's and NCCL's rules. Needs torch 2.13, ninja and a C++ compiler.

It models neither pinned memory nor NCCL's asynchrony.
"""

import contextlib
import os
import threading
import types
from pathlib import Path

import torch
import torch.distributed as dist

from hfsavefix.selftest import harness

NAME = "second"
DEVICE = f"{NAME}:0"
_NCCL_DTYPES = (
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
)
_thread = threading.local()


def build(where):
    import torch.utils.cpp_extension

    source = str(Path(__file__).with_name("device.cpp"))
    torch.utils.cpp_extension.load(NAME, [source], ["-O0"], build_directory=where, is_python_module=False)
    return f"{where}/{NAME}.so"


class Stream:
    def wait_stream(self, other):
        pass


class Event:
    def record(self):
        self.count = torch.ops.second_device.queued()

    def synchronize(self):
        torch.ops.second_device.land(self.count)


def _on_host(tensor):
    """What gloo gets."""
    assert tensor.device.type == NAME, "a collective was given a CPU tensor"
    in_backward = torch._C._current_graph_task_id() != -1  # on CUDA, autograd's threads set their device
    assert in_backward or getattr(_thread, "has_device", False), "this thread has not set its device"
    assert tensor.is_contiguous() and tensor.dtype in _NCCL_DTYPES
    return torch.ops.second_device.on_host.default.redispatch(
        torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), tensor.detach()
    )


class Group(dist.ProcessGroup):
    """As strict as NCCL's, over gloo."""

    _device_types = property(lambda _: [torch.device(NAME)])
    group_name = property(lambda self: self.name_given)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _set_group_name(self, name):
        self.name_given = name

    def getBackendName(self):
        return "strict"

    def allreduce(self, tensors, *options):
        return self.gloo.allreduce(list(map(_on_host, tensors)), *options)

    def reduce(self, tensors, *options):
        return self.gloo.reduce(list(map(_on_host, tensors)), *options)

    def broadcast(self, tensors, *options):
        return self.gloo.broadcast(list(map(_on_host, tensors)), *options)

    def send(self, tensors, *options):
        return self.gloo.send(list(map(_on_host, tensors)), *options)

    def recv(self, tensors, *options):
        return self.gloo.recv(list(map(_on_host, tensors)), *options)

    def allgather(self, outputs, tensors, *_):
        return self.gloo.allgather([list(map(_on_host, outputs[0]))], list(map(_on_host, tensors)))

    def _allgather_base(self, output, tensor, *_):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor])

    def allgather_into_tensor_coalesced(self, outputs, tensors, *_):
        (output,), (tensor,) = outputs, tensors
        return self._allgather_base(output, tensor)

    def barrier(self, *_, **__):
        return self.gloo.barrier()


def start(library):
    """Installs the device, and joins the ranks in a group that takes only its tensors."""
    torch.ops.load_library(library)
    module = types.SimpleNamespace(
        is_initialized=lambda: True,
        is_available=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda _: contextlib.nullcontext(),
        set_device=lambda _: setattr(_thread, "has_device", True),
        manual_seed_all=lambda _: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=lambda *_: torch.ops.second_device.land(torch.ops.second_device.queued()),
    )
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    module.set_device(0)
    torch.accelerator.empty_cache = lambda: None  # it has no cache
    os.environ["ACCELERATE_TORCH_DEVICE"] = DEVICE
    if dist.is_initialized():
        store, place = (
            dist.distributed_c10d._get_default_store(),
            {"rank": dist.get_rank(), "world_size": dist.get_world_size()},
        )
        dist.barrier()
        dist.destroy_process_group()
        dist.Backend.register_backend("strict", Group, devices=[NAME])
        dist.init_process_group("strict", store=dist.PrefixStore(NAME, store), timeout=harness.TIMEOUT, **place)
