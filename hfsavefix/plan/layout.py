"""Which tensors go to disk, under which names: learnt from the installed transformers, never from copied tables."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec
from hfsavefix.plan import configs

Tensors = dict[str, torch.Tensor]


class UnplannableError(SaveError):
    pass


@dataclass(frozen=True)
class Step:
    """Tensors that are converted together: usually one, at most renamed."""

    inputs: tuple[str, ...]
    outputs: dict[str, Spec]
    convert: Callable[[Tensors], Tensors] | None = None

    def apply(self, fetched: Mapping[str, torch.Tensor]) -> Tensors:
        inputs = {name: fetched[name] for name in self.inputs}
        converted = self.convert(inputs) if self.convert else dict(zip(self.outputs, inputs.values()))
        wrong = [
            name for name, spec in self.outputs.items() if name not in converted or Spec.of(converted[name]) != spec
        ]
        if wrong:
            raise SaveError(f"{some(wrong)} did not arrive with the shape and dtype that the model lists")
        return {name: converted[name] for name in self.outputs}


def specs_of(steps: list[Step]) -> dict[str, Spec]:
    return {name: spec for step in steps for name, spec in step.outputs.items()}


def as_named(specs: Mapping[str, Spec]) -> list[Step]:
    return [Step((name,), {name: spec}) for name, spec in specs.items()]


def plan(model: Any, state: Tensors, scratch: Path | None = None) -> list[Step]:
    """What `model.save_pretrained` writes for `state`, whose values are not read. Tied names share one object."""
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    try:
        names = _saved_names(model, state, scratch)
        if revert is None:
            return [Step((name,), {saved: Spec.of(state[name])}) for name, saved in names.items()]
        return _converted(partial(revert, model), {name: state[name] for name in names})
    except Exception as error:
        if isinstance(error, OSError) or "os error" in str(error):  # the disk's fault, as safetensors words it
            raise
        raise UnplannableError(f"its layout cannot be worked out without its values ({describe(error)})") from error


def _saved_names(model: Any, state: Tensors, scratch: Path | None) -> dict[str, str]:
    """Have upstream save one number per tensor, and see which survive its tie removal, under which names."""
    stand_in = copy.copy(model)
    vars(stand_in).update(should_save_on_this_rank=lambda *_: True, _auto_class=None)
    for attribute in configs.FILES:
        if vars(model).get(attribute) is not None:
            vars(stand_in)[attribute] = configs.lenient(vars(model)[attribute], folders.CONFIG)
    names = list(state)
    numbered = {name: torch.tensor([number]) for number, name in enumerate(names)}
    first_name = {id(state[name]): name for name in reversed(names)}
    save = partial(stand_in.save_pretrained, save_original_format=False)  # v5's conversions are planned apart
    with tempfile.TemporaryDirectory(dir=scratch) as folder, quiet():
        try:
            save(folder, state_dict={n: numbered[first_name[id(state[n])]] for n in names})
        except RuntimeError:  # a tie that the model does not declare: both names are saved
            save(folder, state_dict=numbered)
        saved = safetensors.torch.load(Path(folder, folders.SINGLE_FILE).read_bytes())
    found = {}
    for saved_name, number in saved.items():
        # Either name of a tie has the same values, but only the surviving one is converted rightly.
        found[saved_name if saved_name in state else names[int(number)]] = saved_name
        if saved_name in state and state[saved_name] is not state[names[int(number)]]:
            raise SaveError(f"transformers saves another tensor under the name {saved_name}")
    return {name: found[name] for name in names if name in found}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep upstream's progress bar and log lines about a stand-in's files from the user."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging._tqdm_active
    logging.set_verbosity(max(verbosity, logging.ERROR))
    logging._tqdm_active = False  # disable_progress_bar() would also reset the Hub client's setting
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = bars


class _Traced(torch.Tensor):
    """A meta tensor that remembers which inputs it was computed from."""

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


def _converted(revert: Callable[[Tensors], Tensors], state: Tensors) -> list[Step]:
    """Run v5's conversions on meta tensors, and make one step of each set of inputs that they mix."""
    inputs = {}
    for name, tensor in state.items():
        inputs[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta").as_subclass(_Traced)
        inputs[name].origins = frozenset([name])
    untouched = {id(tensor): name for name, tensor in inputs.items()}
    outputs = revert(dict(inputs))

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
            return Step(tuple(group), {saved_name: Spec.of(state[untouched[id(first)]])})
        return Step(tuple(sorted(group)), {name: Spec.of(tensor) for name, tensor in tensors.items()}, revert)

    return [step(group, tensors) for group, tensors in made.items()]
