"""Before a save trusts a backend's offsets, the backend proves them against its library's own gather."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from hfsavefix.errors import describe
from hfsavefix.log import warn_once
from hfsavefix.model.tensors import Proof, Weight
from hfsavefix.ranks.session import Session
from hfsavefix.saving.request import SaveRequest


def proven(request: SaveRequest) -> SaveRequest:
    """Collective. Returns the request, with the library's gather in place of all its offsets if they are in doubt."""
    session, claim, given = request.session, request.claim, request.given
    weights: Mapping[Any, Weight] = {} if claim.unclaimed else claim.weights if given is None else given.shards
    # A rank that saves alone reads no other rank's part.
    doubt = doubt_about((weight for weight in weights.values() if session.size > 1 or not weight.is_split), session)
    if doubt:
        gathered = functools.cache(functools.partial(_gathered, doubt))  # tied names go on sharing one
        weights = {key: gathered(weight) for key, weight in weights.items()}
    if session.rank == 0 and (reasons := {weight.why_gathered for weight in weights.values()} - {""}):
        warn_once(
            f"the backend gathers whole tensors, which is as right but takes more time and memory: {min(reasons)}"
        )
    if not doubt:
        return request
    if given is not None:
        return dataclasses.replace(request, given=given._replace(shards=weights))
    taken = dataclasses.replace(claim.taken, weights=dict(weights))
    return dataclasses.replace(request, claim=dataclasses.replace(claim, taken=taken))


def _one_of_each_kind(weights: Iterable[Weight]) -> list[Proof]:
    """Returns one proof for each kind of sharding, using its smallest weight."""
    first: dict[Hashable, Proof] = {}
    for weight in sorted(weights, key=lambda weight: weight.spec.numel):
        if weight.proof:
            first.setdefault(weight.proof.kind, weight.proof)
    return list(first.values())


def doubt_about(weights: Iterable[Weight], session: Session) -> str | None:
    """Collective. Returns why their offsets cannot be trusted, or None if they can."""
    proofs = _one_of_each_kind(weights)

    def doubt_of(proof: Proof) -> str | None:
        try:
            return None if proof.holds() else "their shards are not where hfsavefix expects them in this release"
        except Exception as error:
            return f"the check of where their shards are has failed ({describe(error)[:300]})"

    if session.step("proofs", len(proofs), lambda counts: len(set(counts.values())) > 1):
        return "the ranks hold different kinds of tensors"
    if not proofs:
        return None
    # Each rank runs them all, since each has collectives.
    doubts = session.collectively("prove", lambda: list(map(doubt_of, proofs)))
    return session.step("proven", next(filter(None, doubts), None), lambda each: min(each.values(), default=None))


def _gathered(why: str, weight: Weight) -> Weight:
    if weight.proof is None:
        return weight
    return dataclasses.replace(weight, cut=None, local=(), proof=None, gather=weight.proof.gather, why_gathered=why)
