"""Brings batches of pieces to the ranks that write them, with collectives on the groups that training uses.

On CPUs the holders send their chunks straight to the writer, so each byte moves once. With NCCL that would cost the
writer some 300 MiB of GPU memory for each peer, for good. There each rank puts its own chunks into a buffer of zeros,
where they belong, and the buffers are summed as integers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Optional, cast

import torch
import torch.distributed as dist

from hfsavefix.errors import SaveError, some
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import arena, pieces, schedule, tensors
from hfsavefix.model.arena import Arena
from hfsavefix.model.pieces import Batch, Piece
from hfsavefix.model.schedule import Delivery
from hfsavefix.model.tensors import Cut, Weight
from hfsavefix.ranks import transport
from hfsavefix.ranks.session import Session

Group = Optional["dist.ProcessGroup"]
Arrival = Callable[[], Batch]  # waits for a batch to reach the host
DEVICES_THAT_SEND: tuple[str, ...] = ("cpu",)
_MAX_BLOCK_BYTES = 32 * 2**20


def stream(deliveries: Sequence[Delivery], weights: Mapping[str, Weight], session: Session) -> Iterator[Batch]:
    """Collective. Yields this rank's batches. One is overwritten once the one after the next has been asked for."""
    fetcher, waiting = _Fetcher(deliveries, weights, session), []
    in_flight = 1 if fetcher.downloads else 0  # a batch leaves the device while the next one travels
    for number in range(max((len(each.batches) for each in deliveries), default=0)):
        turn = [(each.writers, each.batches[number]) for each in deliveries if number < len(each.batches)]
        waiting.append(session.collectively(f"round {number}", functools.partial(fetcher.round, turn)))
        if len(waiting) > in_flight:
            yield waiting.pop(0)()
    yield from (arrival() for arrival in waiting)


class _Fetcher:
    def __init__(self, deliveries: Sequence[Delivery], weights: Mapping[str, Weight], session: Session) -> None:
        self.weights, self.session, self.errors = weights, session, list[Exception]()
        self.writers = tuple(writer for each in deliveries for writer in each.writers)
        writes = session.rank in self.writers
        self.members = functools.cache(
            lambda group: frozenset(dist.get_process_group_ranks(group or dist.group.WORLD))
        )
        self.device = transport.device_of(None) if session.has_process_group else arena.CPU
        self.downloads = transport.Downloads(self.device) if writes and self.device != arena.CPU else None
        largest = max((_buffer_size(batch) for each in deliveries for batch in each.batches), default=0)
        size = min(2 * largest + arena.ALIGNMENT, _MAX_BLOCK_BYTES)
        on_gpu = self.downloads is not None or any(w.tensor is not None and w.tensor.is_cuda for w in weights.values())
        blocks = 0 if not writes else 3 if self.downloads else 2
        self.host = Arena(blocks, size, pinned=on_gpu and torch.cuda.is_available())
        self.incoming = Arena(2, size, self.device) if self.downloads else self.host
        self.scratch = Arena(1 if session.has_process_group else 0, size, self.device)

    @torch.no_grad()
    def round(self, turn: list[tuple[tuple[int, ...], list[Piece]]]) -> Arrival:
        """Fetches one batch for each writer. Returns a function that waits for this rank's."""
        arrivals = [self._fetch(batch, writers) for writers, batch in turn]
        if self.errors:
            raise self.errors[0]
        return lambda: [item for arrival in arrivals if arrival for item in arrival()]

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Records an error for later, since raising between two collectives would leave the other ranks waiting."""
        try:
            yield
        except Exception as error:
            self.errors.append(error)

    def _fetch(self, batch: list[Piece], writers: tuple[int, ...]) -> Arrival | None:
        is_wanted = self.session.rank in writers
        if is_wanted:
            for memory in {self.host, self.incoming}:
                memory.next_block()
        values: dict[Piece, torch.Tensor] = {}
        by_group: dict[Group, list[Piece]] = {}
        for piece in dict.fromkeys(batch):
            weight = self.weights[piece.name]
            travels = schedule.travels(weight, self.session, self.writers)
            if travels and self.session.has_process_group and not weight.gather:
                by_group.setdefault(weight.group, []).append(piece)
                continue
            whole = weight.gather(is_wanted) if weight.gather else weight.tensor
            if is_wanted:
                with self._deferring_errors():
                    values[piece] = self._read(piece, weight, whole)

        copies, tallies = [], []
        for group, parts in by_group.items():
            # Under HSDP each group has the whole model, and only the writer's own group takes part.
            receivers = [writer for writer in writers if writer in self.members(group)]
            if receivers:
                wire = self._transfer(parts, group, receivers)
            if is_wanted:
                if self.downloads:
                    copies.append((self.host.take(Spec.of(wire)), wire))
                tally, *flats = _split_buffer(copies[-1][0] if self.downloads else wire, parts)
                values.update(zip(parts, flats))
                tallies.append((tally, parts))
        if not is_wanted:
            return None
        wait = self.downloads.start(copies) if self.downloads else lambda: None

        def arrival() -> Batch:
            wait()
            for tally, parts in tallies:
                if tally.item() != sum(part.spec.numel for part in parts):
                    raise SaveError(f"the ranks' shards do not make up {some({part.name for part in parts})}")
            return [(piece, values[piece]) for piece in batch]

        return arrival

    def _read(self, piece: Piece, weight: Weight, whole: torch.Tensor | None) -> torch.Tensor:
        """Returns the piece's values without a collective: from files, or from a tensor that this rank has."""
        if weight.cut and not weight.gather:
            flat = self.host.take(piece.spec)
            if weight.tensor is None:
                pieces.read(piece, flat, weight)
            else:
                self._fill(piece, flat)
            return flat
        if whole is None or tuple(whole.shape) != weight.spec.shape:
            raise SaveError(f"{piece.name} did not arrive with the shape that the model lists")
        whole = whole.detach().cpu() if whole.device.type == "xla" else whole.detach()
        if pieces.is_opaque(whole):
            return whole.to("cpu", piece.spec.torch_dtype)
        if whole.device.type == "cpu" and whole.dtype == piece.spec.torch_dtype and whole.is_contiguous():
            return whole.view(-1)[piece.start : piece.stop]
        flat, cut = self.host.take(piece.spec), tensors.all_on(weight.spec.shape, 0)
        for _, within, target in pieces.overlaps(piece, flat, cut.shape, cut.chunks):
            pieces.copy(target, whole[within])
        return flat

    def _transfer(self, parts: list[Piece], group: Group, receivers: list[int]) -> torch.Tensor:
        is_receiver, scratch = self.session.rank in receivers, self.scratch.next_block()
        wire = (self.incoming if is_receiver else scratch).take(Spec((_buffer_size(parts),), "uint8"))
        tally, *flats = _split_buffer(wire, parts)
        # With TORCH_DISTRIBUTED_DEBUG=DETAIL, gloo counts each send, and torch wants equal counts on all ranks.
        if self.device.type in DEVICES_THAT_SEND and dist.get_debug_level() != dist.DebugLevel.DETAIL:
            tally.fill_(self._exchange(dict(zip(parts, flats)), group, receivers))
            return wire
        wire.zero_()
        tally.fill_(sum(map(self._fill, parts, flats)))
        if len(receivers) == 1:
            dist.reduce(wire.view(torch.int32), receivers[0], group=group)
        else:
            dist.all_reduce(wire.view(torch.int32), group=group)
        return wire

    def _fill(self, piece: Piece, flat: torch.Tensor) -> int:
        """Copies this rank's part of the piece into `flat`. Returns how many elements that is."""
        count = 0
        with self._deferring_errors():
            cut, local = self._local_chunks(piece)
            for number, within, target in pieces.overlaps(piece, flat, cut.shape, cut.held_by(self.session.rank)):
                pieces.copy(target, local[number][within])
                count += target.numel()
        return count

    def _exchange(self, flats: dict[Piece, torch.Tensor], group: Group, receivers: list[int]) -> int:
        """Sends and receives the chunks. Returns how many elements a receiver has in `flats` afterwards."""
        rank, messages, unpacked, count = self.session.rank, list[dist.P2POp](), [], 0
        for piece, flat in flats.items():
            cut, local = self._local_chunks(piece)
            own = cut.held_by(rank)
            for number, within, target in pieces.overlaps(piece, flat, cut.shape, own if receivers != [rank] else ()):
                wire = self._for_sending(local[number][within], target)
                messages += [
                    dist.P2POp(dist.isend, _as_bytes(wire), peer, group) for peer in receivers if peer != rank
                ]
            others = [chunk for chunk in cut.chunks if chunk.holder != rank] if rank in receivers else []
            for number, _, target in pieces.overlaps(piece, flat, cut.shape, others):
                wire = target if target.is_contiguous() else self.scratch.take(Spec.of(target))
                messages.append(dist.P2POp(dist.irecv, _as_bytes(wire), cast(int, others[number].holder), group))
                if wire is not target:
                    unpacked.append((target, wire))
                count += target.numel()
        requests = dist.batch_isend_irecv(messages) if messages else []
        if rank in receivers:
            count += sum(map(self._fill, flats, flats.values()))
        for request in requests:
            request.wait()
        for target, wire in unpacked:
            target.copy_(wire)
        return count

    def _for_sending(self, part: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if part.is_contiguous() and (part.device, part.dtype) == (target.device, target.dtype):
            return part
        wire = self.scratch.take(Spec.of(target))
        with self._deferring_errors():
            pieces.copy(wire, part)
        return wire

    def _local_chunks(self, piece: Piece) -> tuple[Cut, list[torch.Tensor]]:
        """Returns the weight's cut, and this rank's chunks of it. An unsharded weight comes from rank 0."""
        weight = self.weights[piece.name]
        cut = weight.cut or tensors.all_on(weight.spec.shape, 0)
        local = weight.local if weight.cut or weight.tensor is None else (weight.tensor,)
        held = zip(cut.held_by(self.session.rank), (part for part in local if part.numel()))
        return cut, [part.detach().reshape(chunk.sizes) for chunk, part in held]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views the tensor as bytes, since NCCL and gloo know few dtypes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _buffer_size(parts: list[Piece]) -> int:
    return arena.ALIGNMENT + sum(arena.aligned(part.spec.nbytes) for part in parts)


def _split_buffer(wire: torch.Tensor, parts: list[Piece]) -> list[torch.Tensor]:
    """Splits the buffer into a count of elements, which shows that each came from one rank, and the pieces."""
    specs = [Spec((1,), "int32"), *(part.spec for part in parts)]
    starts = itertools.accumulate((arena.aligned(spec.nbytes) for spec in specs), initial=0)
    return [wire[start : start + spec.nbytes].view(spec.torch_dtype) for start, spec in zip(starts, specs)]
