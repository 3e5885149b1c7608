"""One save, from the roll call to the published folder."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hfsavefix.backends import xla
from hfsavefix.errors import SaveError, describe
from hfsavefix.frontends import backend, rescue, routes, side_files, upstream_first
from hfsavefix.frontends.backend import Backend
from hfsavefix.frontends.routes import Written
from hfsavefix.log import logger
from hfsavefix.model.live_model import LiveModel
from hfsavefix.options import Options
from hfsavefix.ranks.ranks import AgreedError, Ranks, RanksMissingError
from hfsavefix.storage import publish, verify
from hfsavefix.storage.staging import Stage

Upstream = Callable[[str], object]  # upstream's save_model into the given folder, without a push


def export(
    trainer: Any, folder: Path, options: Options, first: Upstream | None = None, ranks: Ranks | None = None
) -> None:
    """Save the model. With `first`, upstream has the first go, and we export only if it leaves no complete model."""
    started = time.perf_counter()
    with reported(folder):
        on_xla = backend.of(trainer) is Backend.XLA
        if on_xla:
            xla.settle()
        with _collector_paused():
            source = backend.source_of(trainer, options.dtype)
        # Under FSDP a node other than the first may hold no weights yet; on XLA upstream's save has a rendezvous.
        collective = (
            source.is_split or (trainer.is_fsdp_enabled and trainer.args.save_on_each_node) or (on_xla and first)
        )
        ranks = ranks or (
            backend.all_ranks(trainer, options.timeout) if collective else Ranks(trainer.args.process_index)
        )
        try:
            _export(trainer, source, folder, options, first, ranks, started)
        except AgreedError as error:
            if not source.is_split:
                raise
            fallback = rescue.native_checkpoint(trainer, source, folder, ranks)
            raise SaveError(f"{str(error).rstrip('.')}. {fallback}") from error


@contextlib.contextmanager
def reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        retry = "" if isinstance(error, RanksMissingError) else " Mend the cause, or save to another folder."
        raise SaveError(
            f"Could not save to {folder}: {describe(error).rstrip('.')}. The model in memory is intact.{retry}"
        ) from error


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many small objects and frees none. They would set off a full collection while the disk idles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _export(
    trainer: Any,
    source: LiveModel,
    folder: Path,
    options: Options,
    first: Upstream | None,
    ranks: Ranks,
    started: float,
) -> None:
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            stage, first_stage = _elect_writers(trainer, folder, ranks, cleanup)
        if not ranks.writers:  # an unsharded save, and this is not the rank that writes
            if first:
                with side_files.calling_upstream():
                    first(str(folder))
            else:
                routes.stand_by(trainer, source, folder)
            return

        written = None
        with ranks.together():
            if first and not options.dtype:
                written = upstream_first.attempt(trainer, source, stage, folder / first_stage, first, ranks)
            ours_to_write = any(ranks.exchange(True if stage and not written else None).values())
        if ours_to_write:
            with source.reading(ranks), ranks.together():
                written = _write(trainer, source, stage, folder, options, ranks)
        with ranks.together():
            finish(trainer, stage, written, started, ranks)


def _elect_writers(
    trainer: Any, folder: Path, ranks: Ranks, cleanup: contextlib.ExitStack
) -> tuple[Stage | None, str]:
    """The roll call, then one writer per filesystem: a candidate that sees an earlier one's stage withdraws."""
    ranks.writers = list(ranks.exchange(True if backend.may_write(trainer) else None))
    stage = cleanup.enter_context(Stage(folder)) if ranks.writes else None
    names = ranks.exchange(stage.path.name if stage else None)
    alone = stage and not any((folder / name).exists() for rank, name in names.items() if rank < ranks.rank)
    ranks.writers = list(ranks.exchange(True if alone else None))
    return (stage if alone else None), next(iter(names.values()), "")


def _write(
    trainer: Any, source: LiveModel, stage: Stage | None, folder: Path, options: Options, ranks: Ranks
) -> Written | None:
    if stage is None:
        for request in ranks.from_first_writer(None):
            source.fetch(request, ranks)
        routes.stand_by(trainer, source, folder)
        return None
    stage.clear()
    with _collector_paused():
        route = routes.choose(trainer, source, stage, options)
    if ranks.from_first_writer(route.requests) != route.requests:
        raise SaveError("the writers disagree about what to save; install the same packages on every node")
    return route.write(lambda names, allocate: source.fetch(names, ranks, allocate))


def finish(trainer: Any, stage: Stage | None, written: Written | None, started: float, ranks: Ranks) -> None:
    """Publish once every writer has a verified, durable copy."""
    size = publish.seal(stage, written.digests, trainer.state.global_step) if stage and written else 0
    ranks.exchange()
    if stage and written:
        getattr(trainer, "_finish_current_push", lambda: None)()  # an upload may still be reading the old files
        publish.publish(stage)
        verify.warn_non_finite(written.non_finite, stage.folder)
        seconds = time.perf_counter() - started
        logger.info(f"saved {stage.folder}: {written.tensors} tensors, {size} bytes, {seconds:.1f} s")


def target(trainer: Any, output_dir: str | os.PathLike | None) -> Path:
    given = os.fspath(trainer.args.output_dir if output_dir is None else output_dir)
    folder = Path(given).absolute()
    if trainer.args.should_save and (given.startswith("~") or "://" in given):
        logger.warning(f"{given!r} is taken literally, as transformers takes it: the model goes to the local {folder}")
    return folder
