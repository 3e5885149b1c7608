"""Odd models, Trainers, folders and filesystems, and a comparison of our save of them with stock's. For use in a rank.

Each table maps a name to one ingredient; a `Case` picks from every table.
"""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import functools
import gc
import json
import os
import re
import shutil
import stat
import threading
import traceback
import types
import zlib
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers
from torch import nn

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.storage import aside
from support import SINGLE, TRANSFORMERS, read_json, snapshot

MANIFEST = "hfsavefix.json"
WIDTH = 4

# Filesystems


def failing(module, names, code, when=lambda *_: True):
    """A context in which these functions fail, on every thread."""

    def replacement(real):
        def call(*args, **kwargs):
            if when(*args):
                raise OSError(code, os.strerror(code))
            return real(*args, **kwargs)

        return call

    return mock.patch.multiple(module, **{name: replacement(getattr(module, name)) for name in names.split()})


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


LIMITS = {
    "rename ENOSYS": lambda: failing(os, "rename replace", errno.ENOSYS),
    "rename EPERM": lambda: failing(os, "rename replace", errno.EPERM),
    "rename EXDEV": lambda: failing(os, "rename replace", errno.EXDEV),
    "chmod": lambda: failing(os, "chmod fchmod", errno.EPERM),
    "utime": lambda: failing(os, "utime", errno.EPERM),
    "folder fsync": lambda: failing(os, "fsync", errno.EPERM, is_folder),
    "any fsync EINVAL": lambda: failing(os, "fsync", errno.EINVAL),
    "link": lambda: failing(os, "link", errno.EPERM),
    "flock ENOLCK": lambda: failing(fcntl, "flock", errno.ENOLCK),
    "flock ENOSYS": lambda: failing(fcntl, "flock", errno.ENOSYS),
    "flock does nothing": lambda: mock.patch.object(fcntl, "flock", lambda *_: None),
    "statvfs": lambda: failing(os, "statvfs", errno.ENOSYS),
}


@contextlib.contextmanager
def limited(*limits):
    with contextlib.ExitStack() as stack:
        for limit in limits:
            stack.enter_context(LIMITS[limit]())
        yield


# Models


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return self.proj(hidden).tanh()


class Layers:
    def add_layers(self):
        self.embed = nn.Embedding(models.VOCABULARY, WIDTH)
        self.block = Block()
        self.head = nn.Linear(WIDTH, models.VOCABULARY)

    def forward(self, input_ids, labels):
        logits = self.head(self.block(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Plain(Layers, nn.Module):
    def __init__(self):
        super().__init__()
        self.add_layers()


class OddConfig(transformers.PretrainedConfig):
    model_type = "odd"


class Pretrained(Layers, transformers.PreTrainedModel):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.add_layers()
        self.post_init()

    def _init_weights(self, module):
        pass


class SavesMore(Pretrained):
    def save_pretrained(self, save_directory, **options):
        super().save_pretrained(save_directory, **options)
        torch.save(self.head.state_dict(), os.path.join(save_directory, "head.pt"))


def with_lora(model, adapters=("default",), **options):
    import peft

    def config():
        return peft.LoraConfig(r=2, target_modules=["proj"], init_lora_weights=False, **options)

    model = peft.get_peft_model(model, config(), adapters[0])
    for name in adapters[1:]:
        model.add_adapter(name, config())
    return model


def pretrained():
    return Pretrained(OddConfig())


# What is built, and what is done to it once the odd parts are in.
KINDS = {
    "pretrained": (pretrained, None),
    "plain": (Plain, None),
    "llama": (lambda: models.create("tied"), None),
    "own save_pretrained": (lambda: SavesMore(OddConfig()), None),
    "lora": (pretrained, with_lora),
    "lora, several adapters": (pretrained, lambda model: with_lora(model, ("default", "second", "third"))),
    "lora, named, with a head": (pretrained, lambda model: with_lora(model, ("named",), modules_to_save=["head"])),
    "lora on a plain module": (Plain, with_lora),
}


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        register = module.register_parameter if isinstance(tensor, nn.Parameter) else module.register_buffer
        register(name, tensor)
    return module


def of_dtype(name):
    return holder(values=torch.arange(16, dtype=torch.uint8).view(getattr(torch, name)).reshape(2, -1))


class ExtraState(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


class Uncopyable:
    def __reduce_ex__(self, protocol):
        raise TypeError("cannot be copied")


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class PacksItsWeight(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        scale = self.weight.abs().max().item()
        destination[prefix + "packed"] = (self.weight.detach() / scale * 127).to(torch.int8)
        destination[prefix + "scale"] = torch.tensor(scale)


class Slotted(nn.Linear):
    __slots__ = ("scale",)

    def __init__(self):
        super().__init__(2, 2)
        self.scale = 3.0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = self.weight.detach() * self.scale


class EqualToAll(nn.Linear):
    def __eq__(self, other):
        return isinstance(other, EqualToAll)

    def __hash__(self):
        return 0


class ClosesWhenDropped(nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.notes = notes

    def __del__(self):
        self.notes.append("a layer was finalized")


def tie(model, name, declared):
    first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    if declared:
        keys = getattr(model, "_tied_weights_keys", None)
        ours = {f"{name}.1.weight": f"{name}.0.weight"}
        model._tied_weights_keys = {**(keys or {}), **ours} if TRANSFORMERS >= (5,) else [*(keys or []), *ours]
    return nn.Sequential(first, second)


def views(*slices):
    whole = torch.randn(12)
    return holder(**{f"view{number}": whole[part] for number, part in enumerate(slices)})


def hooked(edit):
    layer = nn.Linear(3, 2)
    layer._register_state_dict_hook(lambda module, state, prefix, _: edit(module, state, prefix) and None)
    return layer


def hook_with_a_closure(*_):
    layer = nn.Linear(3, 2)
    layer._register_state_dict_hook(lambda _, state, prefix, __: state.update({prefix + "copy": layer.bias + 1}))
    return layer


def hook_before_saving(*_):
    layer = holder(average=torch.zeros(2), weight=nn.Parameter(torch.randn(2)))
    layer.register_state_dict_pre_hook(lambda module, *_: module.average.copy_(module.weight.detach() / 2))
    return layer


def not_persistent(*_):
    layer = nn.Linear(2, 2)
    layer.register_buffer("cache", torch.randn(3), persistent=False)
    layer.register_buffer("absent", None)
    return layer


def ignored_on_save(model, name):
    model._keys_to_ignore_on_save = [f"{name}.bias"]
    return nn.Linear(2, 2)


def own_state_dict(model, name):
    whole = model.state_dict
    model.state_dict = lambda *a, **k: {key: value for key, value in whole(*a, **k).items() if name not in key}
    return nn.Linear(2, 2)


def odd_names(*_):
    names = ["module", "_orig_mod", "_fsdp_wrapped_module", "größe 重み", 'a/b"c\\', "__metadata__", "lora_A"]
    return nn.ModuleDict({name: nn.Linear(1, 1) for name in names})


def attributes(**values):
    layer = nn.Linear(2, 2)
    vars(layer).update(values)
    return layer


def in_config(model, **values):
    vars(getattr(model, "config", types.SimpleNamespace())).update(values)


def parametrized(*_):
    return nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", Doubled())


def closes_when_dropped(model, _):
    return ClosesWhenDropped(model.notes)


def converted(model, dtype):
    model.to(dtype)


# Each is given the model and a name, and returns the submodule to add under that name, if any.
ODD_TENSORS = {
    **{
        dtype: lambda *_, dtype=dtype: of_dtype(dtype)
        for dtype in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2")
        if hasattr(torch, dtype)
    },
    "Linear(4, 0)": lambda *_: nn.Linear(4, 0),
    "LayerNorm(0)": lambda *_: nn.LayerNorm(0),
    "empty buffer": lambda *_: holder(marker=torch.empty(0)),
    "empty extra state": lambda *_: ExtraState(torch.empty(0, dtype=torch.uint8)),
}
PARTS = {
    **ODD_TENSORS,
    **{
        dtype: lambda *_, dtype=dtype: of_dtype(dtype)
        for dtype in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint16", "uint64", "complex64", "complex128")
        if hasattr(torch, dtype)
    },
    "mixed dtypes": lambda *_: holder(
        a=torch.ones(3, dtype=torch.bool), b=torch.randn(3).double(), c=torch.randn(3).half(), d=torch.arange(3).char()
    ),
    "a bf16 majority": lambda *_: nn.Linear(60, 60).bfloat16(),
    "all bf16": lambda model, _: converted(model, torch.bfloat16),
    "all float64": lambda model, _: converted(model, torch.float64),
    "integer parameter": lambda *_: holder(codes=nn.Parameter(torch.arange(5), requires_grad=False)),
    "not finite": lambda *_: holder(mask=torch.tensor([float("-inf"), float("nan"), -0.0])),
    "0-d": lambda *_: holder(scale=nn.Parameter(torch.randn(())), count=torch.tensor(7), flag=torch.tensor(True)),
    "empty matrix": lambda *_: holder(rows=torch.empty(0, 3), columns=torch.empty(3, 0)),
    "transposed": lambda *_: holder(weight=nn.Parameter(torch.randn(3, 5).T)),
    "channels last": lambda *_: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last),
    "expanded": lambda *_: holder(positions=torch.arange(5).expand(3, -1)),
    "expanded to one row": lambda *_: holder(positions=torch.arange(5).expand(1, -1)),
    "one strided element": lambda *_: holder(value=torch.randn(6)[1::9]),
    "part of a storage": lambda *_: views(slice(3, 7)),
    "disjoint views": lambda *_: views(slice(0, 6), slice(6, 12)),
    "overlapping views": lambda *_: views(slice(0, 8), slice(4, 12)),
    "interleaved views": lambda *_: views(slice(0, 12, 2), slice(1, 12, 2)),
    "identical views": lambda *_: views(slice(None), slice(None)),
    "declared tie": lambda model, name: tie(model, name, declared=True),
    "undeclared tie": lambda model, name: tie(model, name, declared=False),
    "shared submodule": lambda *_: nn.ModuleList([nn.Linear(2, 2)] * 2),
    "shared activation": lambda *_: nn.ModuleList([nn.ReLU()] * 2),
    "not persistent": not_persistent,
    "buffer with a gradient": lambda *_: holder(derived=torch.randn(3, requires_grad=True) * 2),
    "inference tensor": lambda *_: holder(values=torch.inference_mode()(torch.randn)(3)),
    "extra state": lambda *_: ExtraState(torch.arange(3)),
    "extra state that is a dict": lambda *_: ExtraState({"step": 3}),
    "extra state that is None": lambda *_: ExtraState(None),
    "hook renames": lambda *_: hooked(lambda _, state, at: state.update({at + "shift": state.pop(at + "bias")})),
    "hook drops": lambda *_: hooked(lambda _, state, at: state.pop(at + "bias") is None),
    "hook casts": lambda *_: hooked(lambda _, state, at: state.update({at + "bias": state[at + "bias"].half()})),
    "hook slices": lambda *_: hooked(lambda _, state, at: state.update({at + "weight": state[at + "weight"][:1]})),
    "hook reads values": lambda *_: hooked(
        lambda layer, state, at: state.update({at + "top": torch.tensor(layer.weight.max().item())})
    ),
    "hook with a closure": hook_with_a_closure,
    "hook before saving": hook_before_saving,
    "packs its weight": lambda *_: PacksItsWeight(3, 2),
    "own state_dict": own_state_dict,
    "ignored on save": ignored_on_save,
    "old weight_norm": lambda *_: nn.utils.weight_norm(nn.Linear(3, 2)),
    "weight_norm": lambda *_: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "spectral_norm": lambda *_: nn.utils.spectral_norm(nn.Linear(3, 2)),
    "parametrized": parametrized,
    "batch norm": lambda *_: nn.BatchNorm1d(3),
    "LSTM": lambda *_: nn.LSTM(2, 2),
    "parameter list": lambda *_: nn.ParameterList([torch.randn(2), torch.randn(1)]),
    "observer": lambda *_: torch.ao.quantization.PerChannelMinMaxObserver(),
    "sparse": lambda *_: holder(graph=torch.eye(3).to_sparse()),
    "sparse, not persistent": lambda *_: attributes(
        _buffers={"graph": torch.eye(3).to_sparse()}, _non_persistent_buffers_set={"graph"}
    ),
    "lazy": lambda *_: nn.LazyLinear(3),
    "tensor subclass": lambda *_: holder(values=torch.randn(3).as_subclass(Tagged)),
    "parameter subclass": lambda *_: holder(weight=TaggedParameter(torch.randn(3))),
    "scripted": lambda *_: torch.jit.script(nn.Linear(2, 2)),
    "traced": lambda *_: torch.jit.trace(nn.Linear(2, 2), torch.zeros(2)),
    "fx graph": lambda *_: torch.fx.symbolic_trace(Block()),
    "odd names": odd_names,
    "absent submodule": lambda *_: nn.ModuleDict({"absent": None}),
    "slots": lambda *_: Slotted(),
    "equal submodules": lambda *_: nn.Sequential(EqualToAll(2, 2), EqualToAll(2, 2)),
    "layer with __del__": closes_when_dropped,
    "unpicklable attributes": lambda *_: attributes(lock=threading.Lock(), stream=(n for n in ()), it=Uncopyable()),
    "attribute named like hooks": lambda *_: attributes(
        my_hooks=collections.defaultdict(list), state_dict_hooks={1: 2}
    ),
    "points at its parent": lambda model, _: attributes(parent=model, helper=types.SimpleNamespace(model=model)),
    "odd config values": lambda model, _: in_config(model, limit=float("inf"), names={1: "größe"}, pair=(1, 2)),
}


def make_model(kind, parts=()):
    torch.manual_seed(0)
    create, finish = KINDS[kind]
    model = create()
    model.notes = []
    for number, part in enumerate(parts):
        model.add_module(f"odd{number}", PARTS[part](model, f"odd{number}"))
    return finish(model) if finish else model


# Trainers


def overriding(write, after_stock=True):
    """A Trainer class whose `_save` calls `write(trainer, output_dir, state)` on the rank that saves."""

    class Overriding(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            state = dict(self.model.state_dict() if state_dict is None else state_dict)
            if after_stock:
                super()._save(output_dir, state_dict)
            if self.args.should_save:
                os.makedirs(output_dir, exist_ok=True)
                write(self, output_dir, state)

    return Overriding


def put(*path, text="mine"):
    Path(*path).parent.mkdir(parents=True, exist_ok=True)
    Path(*path).write_text(text)


def writing_bin(content, **options):
    def write(trainer, folder, state):
        torch.save(content(trainer.model, state), os.path.join(folder, "pytorch_model.bin"), **options)

    return overriding(write, after_stock=False)


def write_a_script(trainer, folder, state):
    put(folder, "serve.sh")
    os.chmod(Path(folder, "serve.sh"), 0o755)


def write_links(trainer, folder, state):
    put(folder, "real/notes.txt")
    for name, target in {"to-file": "real/notes.txt", "to-folder": "real", "to-nothing": "absent"}.items():
        os.symlink(target, Path(folder, name))


def write_hidden_files(trainer, folder, state):
    for name in (".gitattributes", "_private/.keep", "größe [1].txt"):
        put(folder, name)


def rename_the_weights(trainer, folder, state):
    for path in Path(folder).glob("*model.safetensors"):
        if path.stat().st_mtime > 1:  # not what was there before
            shutil.move(path, path.with_name("renamed.safetensors"))


def remember(trainer, folder, state):
    trainer.saves = getattr(trainer, "saves", 0) + 1
    trainer.model.notes.append("saved")


def mark_the_config(trainer, folder, state):
    trainer.model.config.marked = True
    trainer.model.save_pretrained(folder)


def run_the_model(trainer, folder, state):
    with torch.no_grad():
        put(folder, "loss.txt", text=str(trainer.model.eval()(**models.batch("llama"))["loss"].item()))


def write_trainable_tensors(trainer, folder, state):
    trainable = {name: value.detach() for name, value in trainer.model.named_parameters() if value.requires_grad}
    torch.save(trainable, Path(folder, "adapter_model.bin"))


def merge_the_adapter(trainer, folder, state):
    getattr(trainer.model, "merge_and_unload", lambda: trainer.model)().save_pretrained(folder)


class FinalizesItself(transformers.Trainer):
    def __del__(self):
        self.model.notes.append("the Trainer was finalized")


class HasProperties(transformers.Trainer):
    model = property(lambda self: self.held["model"], lambda self, model: self.held.update(model=model))

    def __init__(self, **options):
        self.held = {}
        super().__init__(**options)


class HasSlots(overriding(lambda trainer, folder, _: put(folder, "label.txt", text=trainer.label))):
    __slots__ = ("label",)

    def __init__(self, **options):
        super().__init__(**options)
        self.label = "in a slot"


class CannotBeCopied(Uncopyable, transformers.Trainer):
    pass


class SavesAnotherModel(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        student, self.model = self.model, models.create("neox")
        super().save_model(os.path.join(output_dir, "teacher"), _internal_call)
        self.model = student
        super().save_model(output_dir, _internal_call)


class TakesOnlyTheFolder(transformers.Trainer):
    def _save(self, output_dir):
        super()._save(output_dir)


class FiltersTheState(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = self.model.state_dict() if state_dict is None else state_dict
        super()._save(output_dir, {name: value for name, value in state.items() if "embed" not in name})


class HalvesTheState(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = self.model.state_dict() if state_dict is None else state_dict
        super()._save(output_dir, {k: v.half() if v.dtype == torch.float32 else v for k, v in state.items()})


class SavesElsewhere(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(os.path.join(output_dir, "inner"), state_dict)


def with_a_method_on_the_instance(**options):
    def _save(self, output_dir=None, state_dict=None):
        transformers.Trainer._save(self, output_dir, state_dict)
        remember(self, output_dir, None)

    trainer = transformers.Trainer(**options)
    trainer._save = types.MethodType(_save, trainer)
    return trainer


def with_a_closure_on_the_instance(**options):
    trainer = transformers.Trainer(**options)
    original = trainer._save

    @functools.wraps(original)
    def _save(output_dir=None, state_dict=None):
        original(output_dir, state_dict)
        put(output_dir, "closure.txt")
        remember(trainer, output_dir, None)

    trainer._save = _save
    return trainer


OWN_BINS = {
    "nested dicts": writing_bin(lambda _, state: {"model": state, "meta": {"step": 2, "tags": ["a"]}}),
    "pickled model": writing_bin(lambda model, _: model),
    "legacy format": writing_bin(lambda _, state: state, _use_new_zipfile_serialization=False),
    "list of tensors": writing_bin(lambda _, state: list(state.values())),
    "pickle protocol 4": writing_bin(lambda _, state: state, pickle_protocol=4),
}
TRAINERS = {
    "stock": transformers.Trainer,
    **OWN_BINS,
    "flat bin": writing_bin(lambda _, state: state),
    "sibling": overriding(lambda _, folder, __: put(f"{folder}_ema", "notes.txt")),
    "subfolder": overriding(lambda trainer, folder, _: trainer.model.save_pretrained(os.path.join(folder, "ema"))),
    "empty folder": overriding(lambda _, folder, __: os.makedirs(Path(folder, "logs/today"), exist_ok=True)),
    "script": overriding(write_a_script),
    "links": overriding(write_links),
    "hidden files": overriding(write_hidden_files),
    "not safetensors": overriding(lambda _, folder, __: put(folder, "encrypted/model.safetensors")),
    "config that is not JSON": overriding(lambda _, folder, __: put(folder, "config.json", text="width: 4")),
    "renames the weights": overriding(rename_the_weights),
    "remembers": overriding(remember),
    "runs the model": overriding(run_the_model),
    "marks the config": overriding(mark_the_config, after_stock=False),
    "merges the adapter": overriding(merge_the_adapter, after_stock=False),
    "trainable tensors": overriding(write_trainable_tensors, after_stock=False),
    "own shards": overriding(lambda t, folder, _: t.model.save_pretrained(folder, max_shard_size=2000), False),
    "variant": overriding(lambda t, folder, _: t.model.save_pretrained(folder, variant="fp16"), False),
    "writes nothing": overriding(lambda *_: None, after_stock=False),
    "ignores the folder": overriding(lambda t, *_: t.model.save_pretrained(t.args.output_dir), after_stock=False),
    "__del__": FinalizesItself,
    "properties": HasProperties,
    "slots": HasSlots,
    "cannot be copied": CannotBeCopied,
    "saves another model": SavesAnotherModel,
    "takes only the folder": TakesOnlyTheFolder,
    "filters the state": FiltersTheState,
    "halves the state": HalvesTheState,
    "saves elsewhere": SavesElsewhere,
    "method on the instance": with_a_method_on_the_instance,
    "closure on the instance": with_a_closure_on_the_instance,
}

# What the folder held before


@functools.cache
def _older_tensors():
    return {name: tensor + 1 for name, tensor in models.create("llama").state_dict().items()}


def older_file(folder):
    safetensors.torch.save_file(_older_tensors(), folder / "model.safetensors", {"format": "pt"})
    put(folder, "config.json", text='{"model_type": "llama"}')


def older_shards(folder):
    files = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(_older_tensors())}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in _older_tensors().items() if files[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    put(folder, "model.safetensors.index.json", text=json.dumps({"metadata": {}, "weight_map": files}))


def older_adapter(folder):
    safetensors.torch.save_file({"older.lora_A.weight": torch.ones(3)}, folder / "adapter_model.safetensors")
    put(folder, "adapter_config.json", text='{"peft_type": "LORA"}')
    put(folder, "README.md", text="My own words.")


def users_files(folder):
    for name in ("notes.txt", "model.fp16.safetensors", "model.onnx", "tokenizer.json", "ema/notes.txt", "_stage-x/a"):
        put(folder, name)
    (folder / "checkpoint-1").mkdir()
    older_file(folder / "checkpoint-1")


def wreckage(folder):
    for name in ("model.safetensors", "model.safetensors.index.json", "config.json", MANIFEST):
        put(folder, name, text="{")


def linked_folder(folder):
    folder.rmdir()
    folder.with_name("real").mkdir()
    folder.symlink_to("real")


PREVIOUS = {
    "no folder": Path.rmdir,
    "empty": lambda folder: None,
    "one file": older_file,
    "shards": older_shards,
    "bin": lambda folder: torch.save(_older_tensors(), folder / "pytorch_model.bin"),
    "adapter": older_adapter,
    "the user's files": users_files,
    "wreckage": wreckage,
    "a link to a folder": linked_folder,
}

# Reading what was saved, without hfsavefix

_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-.*)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json")


def _fingerprint(value):
    if isinstance(value, nn.Module):
        return type(value).__name__, _fingerprint(value.state_dict())
    if isinstance(value, dict):
        return {key: _fingerprint(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_fingerprint(item) for item in value]
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
        return str(value.dtype), list(value.shape), zlib.crc32(flat.view(torch.uint8).numpy().tobytes())
    return repr(value)


def _read_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:  # checks the header against the file
        found = {"format": (file.metadata() or {}).get("format")}
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            found[name] = entry["dtype"], entry["shape"], zlib.crc32(content[start:][slice(*entry["data_offsets"])])
    return found


def _read(path):
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    if path.is_dir():
        return "folder"
    if path.name in ("training_args.bin", "trainer_state.json") or path.name.startswith(("rng_state", "optimizer")):
        return "present"  # they hold times, or the process's random state
    with contextlib.suppress(ValueError, safetensors.SafetensorError):
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        if path.suffix == ".json":
            return json.loads(path.read_text(), parse_constant=str)
    if path.suffix in (".bin", ".pt"):
        return _fingerprint(torch.load(path, weights_only=False))
    return {"text": path.read_text(errors="replace"), "executable": os.access(path, os.X_OK)}


def is_ours(path):
    return (
        path.name.startswith((MANIFEST, "hfsavefix-checkpoint.json", "epoch_start_rng_")) or aside.NAME in path.parts
    )


def contents(root):
    """Everything below `root` but our records. Shards count as the single file that they stand for."""
    found = {str(path.relative_to(root)): _read(path) for path in Path(root).rglob("*") if not is_ours(path)}
    for index in [name for name in found if name.endswith((".safetensors.index.json", ".bin.index.json"))]:
        single = index.removesuffix(".index.json")
        if single not in found and "weight_map" in found[index]:
            shards = {str(Path(index).parent / file) for file in found.pop(index)["weight_map"].values()}
            found[single] = {name: entry for shard in shards for name, entry in found.pop(shard).items()}
    return found


def differences(stock, ours, at=""):
    if TRANSFORMERS < (4, 41) and stock == "nothing" and re.search(r"\]\[odd\d\.[^]]*\]$", at):
        return []  # stock takes empty tensors, and views of one storage, for ties, and loses them
    if stock == "nothing" and re.search(r"adapter_model\.\w+\]\[base_model\.model\.odd\d", at):
        return []  # they are trainable, and stock leaves them out of the adapter
    if not (isinstance(stock, dict) and isinstance(ours, dict)):
        return [] if stock == ours else [f"{at}: stock has {stock!r:.150}, we have {ours!r:.150}"]
    return [
        line
        for key in sorted(stock.keys() | ours.keys(), key=str)
        for line in differences(stock.get(key, "nothing"), ours.get(key, "nothing"), f"{at}[{key}]")
    ]


# The comparison


@contextlib.contextmanager
def applied(**options):
    hfsavefix.apply(**options)
    try:
        yield
    finally:
        hfsavefix.revert()


@contextlib.contextmanager
def inside(folder):
    """Stock and we are given the same relative paths, each in a folder of its own."""
    before = os.getcwd()
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str = "pretrained"
    parts: tuple = ()
    trainer: str = "stock"
    previous: str = "no folder"
    limits: tuple = ()
    max_shard_size: object = "5GB"


def _outcome(case, side):
    """Save the case. Returns what is then on disk and in memory, and the older weight files that are still there."""
    shutil.rmtree(side, ignore_errors=True)
    with inside(side):
        model = make_model(case.kind, case.parts)
        trainer = training.build(SINGLE, None, TRAINERS[case.trainer], model, output_dir="saved")
        PREVIOUS[case.previous](Path("saved"))  # Trainer made the folder
        before = snapshot(".")
        for name in before:
            os.utime(name, (0, 0))
        with limited(*case.limits):
            trainer.save_model("saved")
        gc.collect()  # a copy that the save made is finalized now
        after = snapshot(".")
        older = {
            name
            for name in before
            if after.get(name) == before[name] and _WEIGHTS.fullmatch(name.removeprefix("saved/"))
        }
        for name in older:
            os.unlink(name)
        memory = {"notes": list(model.notes), "saves": getattr(trainer, "saves", 0), "same": trainer.model is model}
        return {"files": contents("."), "memory": memory}, older


def compare(case):
    """How our save of the case differs from stock's, line by line. None if stock cannot save it."""
    gc.freeze()  # or each collection would walk through all that is imported
    try:
        stock, stock_older = _outcome(case, "stock")
    except Exception:
        return None
    try:
        with applied(max_shard_size=case.max_shard_size):
            ours, our_older = _outcome(case, "ours")
    except Exception as error:
        traceback.print_exc()
        return [f"only we raise {error!r:.400}"]
    found = differences(stock, ours)
    if case.trainer == "halves the state":  # we make the config agree with the tensors, on purpose
        found = [line for line in found if not re.search(r"config\.json\]\[(torch_)?dtype\]", line)]
    if not {"saved/model.safetensors", "saved/pytorch_model.bin"} & stock["files"].keys():
        lost = [name for name in stock_older - our_older if "adapter" not in name]
        found += [f"{name} was removed, though no model replaces it" for name in sorted(lost)]
    elif case.trainer == "stock" and case.kind != "own save_pretrained":
        # Of what stock leaves, only what the loader would take in place of the new weights must go.
        found += [f"{name} is stale" for name in sorted(our_older) if name not in stock_older or "adapter" in name]
    return found


def compare_all(cases):
    """The differences of each case that has any, and the cases that stock cannot save."""
    results = {name: compare(case) for name, case in cases.items()}
    refused = [name for name, found in results.items() if found is None]
    return {name: found[:5] for name, found in results.items() if found}, refused


def shards_named_by(folder):
    return set(read_json(Path(folder, "model.safetensors.index.json"))["weight_map"].values())


def stages_in(folder):
    return list(Path(folder).rglob("_stage-hfsavefix-*"))
