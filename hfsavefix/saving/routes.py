"""The four ways in which weights reach a folder. Each runs on all ranks, and returns None on all if it cannot serve.

live       upstream saves an unsharded model as it is, and the result is checked
streamed   upstream writes the side files; we write the weights, a batch at a time
gathered   the publishers get whole tensors, and hand upstream's writer a twin that holds them
upstream   upstream saves a model that only it, or that it too, can put together, and the result is checked
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import nn

from hfsavefix import bugs
from hfsavefix.backends import fsdp1, offloaded, whole
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FIXED, UNKNOWN
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import fetching, schedule, wrappers
from hfsavefix.model import inventory as inventories
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import configs
from hfsavefix.model.tensors import Tensors
from hfsavefix.ranks.session import Session
from hfsavefix.saving import roles as all_roles
from hfsavefix.saving.job import Place, SaveJob
from hfsavefix.saving.plan import absent, assembly, base_settings, completeness, dtypes, merging, planning, unfrozen
from hfsavefix.saving.plan.planning import Files, Plan, Share
from hfsavefix.saving.roles import Roles
from hfsavefix.storage import disk, liveness, verify
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written
from hfsavefix.storage.writer import Parts, Writer, write_index

Report = tuple[dict[str, str], list[str]]  # of one writer: its files' digests, and the tensors that are not finite


@dataclasses.dataclass
class Save:
    """One save, as this rank sees it."""

    job: SaveJob
    session: Session
    roles: Roles
    place: Place
    is_live: bool = False  # upstream writes the model itself, so no twin is made

    @property
    def publishes(self) -> bool:
        return self.session.rank in self.roles.publishers

    @functools.cached_property
    def inventory(self) -> Inventory:
        source = self.job.source
        if isinstance(source, Inventory):
            listed = source
        else:
            listed = inventories.as_it_is(wrappers.bare(source)) if self.is_live else self.job.claim.inventory(source)
            if listed.placeholders:
                raise verify.refuse(listed.placeholders)
            if self.job.options.merge_lora:
                return merging.merged(listed)
        if wrappers.has_adapter(listed.twin) and listed.stand_ins and not self.is_live:
            unfrozen.mark(listed, self.changed_in_the_base(listed))
        return listed

    def changed_in_the_base(self, inventory: Inventory) -> set[str]:
        """Returns the parameters under an adapter that a load of its base would not give back."""
        assert inventory.twin is not None
        changed = unfrozen.trained(inventory, self.job.optimizer)
        if self.publishes:
            with bugs.optional("look for weights that the adapter's base lacks"):
                changed |= unfrozen.names_of(inventory.twin, absent.from_the_base(inventory.twin))
        return changed


def choose(job: SaveJob) -> list[str]:
    """The routes to try, in order. The last always serves."""
    exporter, options = job.exporter, job.options
    if options.merge_lora and isinstance(job.source, nn.Module):
        merging.require_mergeable(wrappers.bare(job.source))
        if job.claim.unclaimed:
            raise SaveError(f"hfsavefix does not handle {job.claim.unclaimed.way}. {merging.OFFLINE}")
    if job.claim.unclaimed:
        return ["upstream"]
    is_streamable = exporter.is_streamable and not exporter.is_override and exporter.given is None
    ours = ["streamed", "gathered"] if is_streamable else ["gathered"]
    if _is_for_upstream(job):
        return ["live"] if exporter.is_override else ["live", *ours]
    if exporter.is_override or exporter.given is not None:
        return ours
    # On a sharded model, unknown code may hang or exhaust memory.
    is_trusted = exporter.verdict == FIXED or (exporter.verdict == UNKNOWN and not job.claim.is_split)
    return ["upstream", *ours] if is_trusted and not (options.dtype or options.merge_lora) else ours


def _is_for_upstream(job: SaveJob) -> bool:
    """True for an unsharded model, unless an option needs our writer."""
    exporter, options, model = job.exporter, job.options, job.source
    if not (isinstance(model, nn.Module) and exporter.saves_plain_models and job.claim.is_plain):
        return False
    can_be_resized = exporter.is_streamable and not exporter.is_override and planning.is_ordinary(wrappers.bare(model))
    return not (options.dtype or options.merge_lora or (options.max_shard_bytes and can_be_resized))


def live(save: Save) -> Written | None:
    """Needs no other rank. If upstream fails, or leaves out a part, the routes that follow may get round the cause."""
    exporter, inventory = save.job.exporter, save.inventory
    try:
        exporter.save_live(save.place)
    except Exception as error:
        is_final = exporter.is_override or not save.publishes or disk.has_failed(error, save.place.folder)
        if is_final or bugs.is_a_bug(error) or bugs.is_from_a_signal_handler(error):
            raise
        return None
    if not save.publishes:
        return Written()
    if exporter.is_override:
        return _inspect(save)
    if wrappers.has_adapter(inventory.twin):
        wanted = unfrozen.names(inventory.twin, exporter.with_embeddings, save.changed_in_the_base(inventory))
        values = inventory.stand_ins if exporter.callers_state is None else exporter.callers_state
        unfrozen.add_to_the_adapters(save.place.path, inventory.twin, wanted, values)
    with contextlib.suppress(SaveError):
        written = _inspect(save)
        if written.specs and (exporter.given is not None or completeness.holds_the_plain_model(inventory, written)):
            return written
    return None


def streamed(save: Save) -> Written | None:
    job, session, roles, place = save.job, save.session, save.roles, save.place
    if not roles.publishers:
        return Written()
    inventory, names, plan = save.inventory, None, None
    if save.publishes:
        place.clear()
        names = planning.learn_names(inventory, place.path, functools.partial(job.exporter.write, place))
        plan = None if names is None else planning.streamed(inventory, job.options, job.exporter.file_name, names)
    most = session.tell("most writers", _most_writers(save, plan) if plan else 0, roles.coordinator)
    if not most:
        return None
    if most > 1:
        assert isinstance(place, Stage)
        roles = all_roles.with_more_writers(job, session, roles, place.root, most)
    if roles.writers != roles.publishers:  # each rebuilds its own conversions from the coordinator's names
        names = session.tell("names", names, roles.coordinator)
        if session.rank in roles.writers and names is not None:
            plan = planning.streamed(inventory, job.options, job.exporter.file_name, names, len(roles.writers))

    _pass_on_settings(save, inventory.twin)
    plan, reports = plan or Plan(), []
    with _transfer(save, plan, inventory, roles.writers) as (share, outputs):
        if share.files and not job.exporter.only_reads:
            reports.append(_write(outputs, place.path, share.files, job.options.progress and save.publishes))
        collections.deque(outputs, maxlen=0)
    if roles.writers != roles.publishers:
        theirs = None if save.publishes or not reports else reports[0]
        session.step("written", theirs, lambda each: reports.extend(each.values()), roles.coordinator)
    return _verify(save, plan, reports) if save.publishes and not job.exporter.only_reads else Written()


def _most_writers(save: Save, plan: Plan) -> int:
    # A backend's own gather brings whole tensors, or the whole model, to every writer's node.
    is_gathered = any(weight.gather for weight in save.inventory.weights.values())
    if is_gathered or not save.session.has_process_group or len(save.roles.publishers) > 1:
        return 1
    return max(min(save.job.options.writers or len(plan.files), save.session.size), 1)


def _write(outputs: Iterator[Parts], folder: Path, files: Files, progress: bool) -> Report:
    with Writer(folder, files, progress) as writer:
        for parts in outputs:
            writer.put(parts)
            del parts
    for file in files:
        disk.sync(folder / file)  # only its own host can
    return {file: str(digest) for file, digest in writer.digests.items()}, list(writer.non_finite)[:1000]


def _verify(save: Save, plan: Plan, reports: list[Report]) -> Written:
    folder = save.place.path
    if len(plan.files) > 1:
        write_index(folder, plan.files, save.inventory.twin)
    verify.matches(folder, plan.outputs)
    _finish_config(save, plan.outputs)
    written = Written(plan.outputs)
    for digests, non_finite in reports:
        written.digests.update({folder / file: digest for file, digest in digests.items()})
        written.non_finite += non_finite
    return written


def gathered(save: Save) -> Written:
    exporter = save.job.exporter
    twin, state = _gather(save) if save.roles.publishers else (None, None)
    if save.publishes:
        save.place.clear()
        exporter.write(save.place, twin, state)
        if twin is not None and not exporter.is_override:
            _add_the_unfrozen(save, twin, state)
    elif exporter.is_override:
        exporter.stand_by(save.place, save.inventory.filled({}) if save.job.claim.is_split else None)
    _pass_on_settings(save, twin)
    del twin, state
    if exporter.is_override:
        save.session.wait("overridden")
    return _inspect(save) if save.publishes else Written()


def _pass_on_settings(save: Save, twin: nn.Module | None) -> None:
    """Collective. Sets on the live configs what the writer has set on the twin's, as stock's own save does."""
    model, settings = save.job.claim.model, {}
    if model is None or save.job.options.merge_lora:
        return
    if twin is not None and save.session.rank == save.roles.coordinator:
        with bugs.optional("read what the save has set in the config"):
            settings = configs.differences(twin, wrappers.bare(model))
    for attribute, values in save.session.tell("settings", settings, save.roles.coordinator).items():
        vars(getattr(wrappers.bare(model), attribute)).update(values)


def _add_the_unfrozen(save: Save, twin: nn.Module, state: Tensors | None) -> None:
    exporter, model = save.job.exporter, save.inventory.twin
    if wanted := unfrozen.names(model, exporter.with_embeddings):
        callers = exporter.callers_state if exporter.given is not None else None
        values = twin.state_dict() if callers is None and not state else {**(callers or {}), **(state or {})}
        unfrozen.add_to_the_adapters(save.place.path, model, wanted, values)


def _gather(save: Save) -> tuple[nn.Module | None, Tensors | None]:
    """On a publisher, the model to hand to the exporter, and the tensors that were fetched for it."""
    job, inventory, given = save.job, save.inventory, save.job.exporter.given
    is_ready = job.claim.backend in (whole, offloaded) and not job.options.dtype and not inventory.needs_copies
    wanted = inventory if given is None else Inventory(dict(given))
    plan = Plan()
    if save.publishes and (given or (given is None and not is_ready)):
        plan = planning.gathered(wanted, job.options, job.exporter.wants_base)
    with _transfer(save, plan, wanted, save.roles.publishers) as (share, outputs):
        tensors = {name: tensor for parts in outputs for name, tensor in parts}
    if not save.publishes:
        return None, None
    if given is not None:
        values = {given[name]: tensor for name, tensor in tensors.items()}
        return inventory.sharing, {name: values[weight] for name, weight in given.items()}
    twin, state = inventory.with_state(tensors) if share.steps else (inventory.sharing, None)
    itself = _live_for_an_override(job, inventory)
    return (twin if itself is None else itself), state


def _live_for_an_override(job: SaveJob, inventory: Inventory) -> nn.Module | None:
    """As on stock, unless the model has to be gathered, unwrapped, cast, merged or taken off an XLA device."""
    if not job.exporter.is_override or inventory.live is None or job.claim.is_split:
        return None
    is_changed = job.options.dtype or inventory.computed or inventory.is_on_xla
    is_wrapped = wrappers.has_wrappers(wrappers.bare(inventory.live)) or job.claim.backend is fsdp1
    return None if is_changed or is_wrapped else wrappers.bare(inventory.live)


@contextlib.contextmanager
def _transfer(
    save: Save, plan: Plan, inventory: Inventory, writers: tuple[int, ...]
) -> Iterator[tuple[Share, Iterator[Parts]]]:
    """Collective. Yields this rank's share, and its tensors as they arrive. Every rank must read those to the end."""
    session = save.session
    deliveries = schedule.agree_on([share.batches for share in plan.shares], inventory.weights, session, writers)
    share = plan.shares[writers.index(session.rank) if len(plan.shares) > 1 else 0]
    is_needed = any(delivery.batches for delivery in deliveries)
    with session.bracket(save.job.claim.reading() if is_needed else contextlib.nullcontext()):
        yield share, assembly.outputs(share.steps, inventory, fetching.stream(deliveries, inventory.weights, session))


def upstream(save: Save) -> Written | None:
    place, unclaimed = save.place, save.job.claim.unclaimed
    has_finished = True
    try:
        save.job.exporter.save_live(place)
    except Exception as error:
        if unclaimed or bugs.is_a_bug(error):
            raise
        has_finished = False  # if the cause lasts, the next route reports it
    save.session.wait("upstream")
    if isinstance(place, Stage) and not (save.publishes or liveness.is_owned(place.root)):
        shutil.rmtree(place.root, ignore_errors=True)  # upstream has made the stage's namesake on another disk

    written = Written()
    if unclaimed and save.publishes:
        written = _inspect(save)
        if written.specs or save.session.rank == save.roles.coordinator:
            completeness.of_unclaimed(save.inventory, written, place.path, unclaimed, save.job.options.dtype)
    elif save.publishes:
        try:
            written, is_plain = _inspect(save), save.job.exporter.is_streamable
            has_finished = has_finished and completeness.holds_the_model(save.inventory, written, place.path, is_plain)
        except SaveError:
            has_finished = False
    has_failed = save.session.step("complete", (save.publishes and not has_finished) or None, bool)
    return None if has_failed else written


def _inspect(save: Save) -> Written:
    """Checks files that another writer has written."""
    job, inventory, place = save.job, save.inventory, save.place
    if isinstance(place, InPlace) and job.claim.is_split:
        verify.require_values(place)
    written = verify.written_by_upstream(
        place, inventory.shapes, may_be_empty=save.is_live and job.exporter.is_override
    )
    is_callers_choice = job.exporter.is_override or job.exporter.given is not None
    written.is_partial = is_callers_choice and completeness.is_partial(inventory, written)
    with contextlib.suppress(SaveError):  # an override's config.json need not be JSON
        _finish_config(save, written.specs)
    return written


def _finish_config(save: Save, specs: Mapping[str, Spec]) -> None:
    folder, inventory = save.place.path, save.inventory
    if inventory.base_folder and not save.job.exporter.is_override:
        base_settings.keep_the_bases_config(folder, inventory.twin, inventory.base_folder)
    dtypes.align_config(folder, inventory.twin, specs.values(), save.job.options.dtype)


def first_that_serves(chosen: list[str], save: Save) -> tuple[Save, Written]:
    """Tries the routes in turn. Returns the save as the one that has served saw it, and what that has written."""
    by_name = {route.__name__: route for route in (live, streamed, gathered, upstream)}
    for name in chosen:
        attempt = dataclasses.replace(save, is_live=True) if name == "live" else save
        if written := by_name[name](attempt):
            return attempt, written
    raise AssertionError("the last route always serves")
