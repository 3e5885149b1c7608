"""Which tensors go to disk, under which names: learnt from the installed transformers, never from copied tables."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.tensors import Spec
from hfsavefix.model.stand_ins import probe, twin
from hfsavefix.model.stand_ins.probe import Names, Ties, UnplannableError
from hfsavefix.model.tensors import Tensors, Weight


@dataclass(frozen=True)
class Step:
    """Tensors that are converted together: usually one, at most renamed."""

    inputs: tuple[str, ...]
    outputs: dict[str, Spec]
    convert: Callable[[Tensors], Tensors] | None = None
    # In place of that: the rows of the one output, from as many of the last input and the number of the first.
    convert_rows: Callable[[Tensors, int], torch.Tensor] | None = None
    span: tuple[int, int] | None = None  # in place of either: the elements of the one input that are the one output

    def apply(self, fetched: Mapping[str, torch.Tensor]) -> Tensors:
        inputs = {name: fetched[name] for name in self.inputs}
        converted = self.convert(inputs) if self.convert else dict(zip(self.outputs, inputs.values()))
        wrong = [
            name for name, spec in self.outputs.items() if name not in converted or Spec.of(converted[name]) != spec
        ]
        if wrong:
            raise SaveError(f"{some(wrong)} did not arrive with the shape and dtype that the model lists")
        return {name: converted[name] for name in self.outputs}

    def undo(self, outputs: Tensors, inputs: Mapping[str, Spec]) -> Tensors:
        """Undoes a conversion. That only moves elements, so converting their positions shows where each came from."""
        if self.convert is None:
            return dict(zip(self.inputs, outputs.values()))
        sizes = [inputs[name].numel for name in self.inputs]

        def cut(flat: torch.Tensor) -> Tensors:
            return {name: part.view(inputs[name].shape) for name, part in zip(self.inputs, flat.split(sizes))}

        positions = self.convert(
            cut(torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64, device="cpu"))
        )
        flat = torch.zeros(sum(sizes), dtype=next(iter(outputs.values())).dtype, device="cpu")
        for name, tensor in outputs.items():
            flat[positions.pop(name)] = tensor.to(flat.dtype)
        again = self.convert(cut(flat))
        if not all(torch.equal(again[name].nan_to_num(), tensor.nan_to_num()) for name, tensor in outputs.items()):
            raise SaveError(f"the conversion of {some(self.inputs)} cannot be undone. Use from_pretrained")
        return cut(flat)


def specs_of(steps: list[Step]) -> dict[str, Spec]:
    return {name: spec for step in steps for name, spec in step.outputs.items()}


def as_named(specs: Mapping[str, Spec]) -> list[Step]:
    return [Step((name,), {name: spec}) for name, spec in specs.items()]


def in_memory_names(steps: list[Step], saved: Mapping[str, Weight], state: Mapping[str, Spec]) -> dict[str, Weight]:
    """Returns stored weights under the names of `state`. transformers 5 renames and fuses tensors as it loads them."""
    weights = {name: saved[name] for name in state if name in saved}
    for step in (step for step in steps if step.outputs.keys() <= saved.keys()):
        first = saved[next(iter(step.outputs))]
        for name in step.inputs:
            fused = Weight(Spec(state[name].shape, first.spec.dtype), gather=partial(_fused, step, saved, state, name))
            weights[name] = fused if step.convert else first
    return weights


def _fused(step: Step, saved: Mapping[str, Weight], state: Mapping[str, Spec], name: str, _: bool) -> torch.Tensor:
    return step.undo({output: saved[output].read() for output in step.outputs}, state)[name]


def steps_for(model: nn.Module | None, names: Names, specs: Mapping[str, Spec]) -> list[Step]:
    """Returns what upstream would make of the tensors that it saves under these names. None of them is read."""
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    if revert is None or not names:
        return [Step((name,), {saved: specs[name]}) for name, saved in names.items()]
    try:
        return _converted(partial(revert, model), {name: specs[name] for name in names})
    except Exception as error:
        raise UnplannableError(f"its layout cannot be worked out without its values ({describe(error)})") from error


def of(model: nn.Module | None, state: Ties, specs: Mapping[str, Spec], scratch: Path | None = None) -> list[Step]:
    """Returns what `model.save_pretrained` would make of these tensors."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        names = probe.saved_names(model, state, Path(folder), partial(probe.save_weights, Path(folder)))
    return steps_for(model, names, specs)


def as_loaded_from(stored: Collection[str], model: Any) -> Any:
    """Returns the model, or a copy that saves under the prefixes of these names, as it would after loading them.

    transformers 5 drops prefixes such as CLIP's `vision_model` on loading. Only a model that it loaded puts them back.
    """
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming, rename_source_key
    except ImportError:
        return model
    if getattr(model, "_weight_conversions", None) is not None:
        return model
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    prefixes = [each for each in conversions if isinstance(each, PrefixChange)]
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    for name in stored if prefixes else ():
        rename_source_key(name, renamings, [])
    unused = [each for each in prefixes if not each.was_used()]
    if len(unused) == len(prefixes):
        return model
    return twin.shallow_copy(model, _weight_conversions=[each for each in conversions if each not in unused])


class _Traced(torch.Tensor):
    """This meta tensor remembers which inputs it was computed from."""

    origins: frozenset[str]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        origins = frozenset().union(*(tensor.origins for tensor in _traced((args, kwargs))))
        for tensor in _traced(result):
            tensor.origins = origins
        return result


def _traced(value: Any) -> list[_Traced]:
    return [leaf for leaf in torch.utils._pytree.tree_flatten(value)[0] if isinstance(leaf, _Traced)]


def _converted(revert: Callable[[Tensors], Tensors], specs: Mapping[str, Spec]) -> list[Step]:
    """Runs v5's conversions on meta tensors, and makes one step of each set of inputs that they mix."""
    inputs: dict[str, Any] = {}
    for name, spec in specs.items():
        inputs[name] = torch.empty(spec.shape, dtype=spec.torch_dtype, device="meta").as_subclass(_Traced)
        inputs[name].origins = frozenset([name])
    untouched = {id(tensor): name for name, tensor in inputs.items()}
    outputs: dict[str, Any] = revert(dict(inputs))

    groups = {name: frozenset([name]) for name in inputs}
    for tensor in outputs.values():
        merged = frozenset().union(*(groups[name] for name in tensor.origins))
        groups.update(dict.fromkeys(merged, merged))
    made: dict[frozenset[str], Tensors] = {}
    for name, tensor in outputs.items():
        made.setdefault(groups[min(tensor.origins)], {})[name] = tensor

    def step(group: frozenset[str], tensors: Tensors) -> Step:
        (saved_name, first), *others = tensors.items()
        if not others and id(first) in untouched:
            return Step(tuple(group), {saved_name: specs[untouched[id(first)]]})
        return Step(tuple(sorted(group)), {name: Spec.of(tensor) for name, tensor in tensors.items()}, revert)

    return [step(group, tensors) for group, tensors in made.items()]
