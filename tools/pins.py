"""Regenerates hfsavefix/shim/pins.json, and the support table in docs/evidence.md.

    python tools/pins.py

It fingerprints every release. A fix knows a fingerprint only from a release on which its scenarios passed the sweep
(tools/sweep.json).
"""

from __future__ import annotations

import ast
import functools
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from releases import CACHE, ROOT, UPSTREAMS, key, published, unpack

import patches

sys.path.insert(0, str(ROOT))
from hfsavefix.formats import fingerprints as upstream_code
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS
from hfsavefix.shim import pins
from hfsavefix.shim.fixes import FIXES, TRAITS, pinned

OLDEST = {"transformers": "4.37.0", "accelerate": "0.28.0", "peft": "0.8.0", "optimum-neuron": "0.0.9"}
# The wrapper of its callback only takes a note. Those few lines were read in these releases, and are not run.
READ = {"dvclive": ["3.0.0", "3.48.1", "3.49.1"]}
SWEEP = ROOT / "tools/sweep.json"
XLA_LOADER_MENDED = "0.34.0"
# Their diffs do a part of what the shim does, so it stays on.
PARTLY_PATCHED = {"safe-write", "safe-checkpoint", "fsdp-resume", "save-pretrained", "load-best", "resume-anywhere"}
# These save through the same wrappers as `fsdp-sharded`, which vouches for them on a release where they have not run.
VOUCHED_FOR = {"zero3-gather", "parallel-save", "xla-fsdp"}
Prints = dict[str, str]
Known = dict[str, dict[str, dict[str, str]]]  # fix: function: fingerprint: the release that vouches for it


@functools.cache
def functions_in(distribution: str, fix: str | None = None) -> list[str]:
    functions = {function for each in ([fix] if fix else FIXES) for function in pinned(each)}
    return sorted(function for function in functions if function.startswith(UPSTREAMS[distribution][0] + "."))


def source_of(function: str, distribution: str, version: str, diffs: tuple[Path, ...] = ()) -> str:
    file = upstream_code.file_of(function)
    source = (sources(distribution, version) / file).read_text(encoding="utf-8")
    return patches.applied(source, Path(UPSTREAMS[distribution][1], file).as_posix(), diffs)


@functools.cache
def print_of(function: str, distribution: str, version: str, diffs: tuple[Path, ...] = ()) -> str:
    return upstream_code.fingerprint(source_of(function, distribution, version, diffs), function.partition(":")[2])


@functools.cache
def sources(distribution: str, version: str) -> Path:
    """The release's pinned files, kept so that a second run downloads nothing."""
    files = set(map(upstream_code.file_of, functions_in(distribution)))
    kept = CACHE / "sources" / distribution / version
    if not all((kept / file).exists() for file in files):
        with tempfile.TemporaryDirectory() as scratch:
            unpack(distribution, version, Path(scratch))
            for file in files:
                (kept / file).parent.mkdir(parents=True, exist_ok=True)
                (kept / file).write_bytes(Path(scratch, file).read_bytes() if Path(scratch, file).exists() else b"")
    return kept


@functools.cache
def scan(distribution: str) -> dict[str, Prints]:
    versions = READ.get(distribution) or published(distribution, OLDEST[distribution])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda version: sources(distribution, version), versions))
    functions = functions_in(distribution)
    return {version: {each: print_of(each, distribution, version) for each in functions} for version in versions}


def subsets(items: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Each choice among these patches in which none is without one of them that it needs."""
    every = (subset for size in range(len(items) + 1) for subset in itertools.combinations(items, size))
    return [subset for subset in every if set(patches.with_needs(subset)).intersection(items) == set(subset)]


def patched_print(series: str, function: str, subset: tuple[Path, ...]) -> str:
    return print_of(function, *series.split("/"), subset)


@functools.cache
def editors_of(series: str, function: str) -> list[Path]:
    def edits(patch: Path) -> bool:
        needed = tuple(each for each in patches.with_needs([patch]) if each != patch)
        return patched_print(series, function, (*needed, patch)) != patched_print(series, function, needed)

    return list(filter(edits, patches.patches_of(series)))


def patched_states(series: str, fix: str) -> list[tuple[bool, Prints]]:
    """A maintainer may pick any patches. For each choice: whether it has all of the fix's, and the fix's prints."""
    every = patches.patches_of(series)
    own = {patch for patch in every if patches.fix_of(patch) == fix}
    editors = {function: editors_of(series, function) for function in functions_in(series.split("/")[0], fix)}
    seen = [patch for patch in every if any(patch in group for group in editors.values())]
    return [
        (
            bool(own & set(seen)) and own & set(seen) <= set(subset),
            {f: patched_print(series, f, tuple(p for p in subset if p in group)) for f, group in editors.items()},
        )
        for subset in subsets(seen)
    ]


def verdict(run: dict, fix: str) -> bool | None:
    """Whether the fix's scenarios passed in this run of the sweep; None if they have not run."""
    symptoms = {run["fixed"][s.name] for s in SCENARIOS if s.fix == fix and s.name in run["fixed"]}
    if not symptoms:
        return verdict(run, "fsdp-sharded") if fix in VOUCHED_FOR else None
    return symptoms == {RIGHT}


def learn(known: Known, fix: str, distribution: str, prints: Prints, evidence: str) -> None:
    for function in functions_in(distribution, fix):
        # optimum-neuron has renamed its trainer's class without changing the methods.
        method = function.rpartition(".")[2] if distribution == "optimum-neuron" else function
        for namesake in (each for each in functions_in(distribution, fix) if each.endswith(method)):
            known[fix].setdefault(namesake, {}).setdefault(prints[function], evidence)


def learnt(releases: dict[str, dict[str, Prints]], sweep: list[dict]) -> Known:
    known: Known = {fix: {} for fix in FIXES}
    for run, fix, distribution in itertools.product(sweep, FIXES, releases):
        if distribution in run and verdict(run, fix):
            learn(known, fix, distribution, releases[distribution][run[distribution]], run[distribution])
    return known


def build(releases: dict[str, dict[str, Prints]], sweep: list[dict]) -> dict:
    known = learnt(releases, sweep)
    fixed: dict[str, dict[str, list[Prints]]] = {}

    def mended(fix: str, distribution: str, prints: Prints) -> None:
        state = {function: prints[function] for function in functions_in(distribution, fix)}
        states = fixed.setdefault(fix, {}).setdefault(distribution, [])
        if state not in states:
            states.append(state)

    on_neuron = [
        (releases["optimum-neuron"][run["optimum-neuron"]], set(run["stock"].values()) == {"right"})
        for run in sweep
        if verdict(run, "neuron-save")
    ]
    for prints, _ in on_neuron:
        if (prints, False) not in on_neuron:  # the same code can be right with one transformers and not another
            mended("neuron-save", "optimum-neuron", prints)
    for version, prints in releases["accelerate"].items():
        if key(version) >= key(XLA_LOADER_MENDED):
            mended("xla-fsdp", "accelerate", prints)
    for series in (series for series in patches.all_series() if series.split("/")[0] in OLDEST):
        for fix in FIXES:
            for has_its_patches, prints in patched_states(series, fix):
                learn(known, fix, series.split("/")[0], prints, f"{series.split('/')[1]} with our diffs")
                if has_its_patches and fix not in PARTLY_PATCHED:
                    mended(fix, series.split("/")[0], prints)
    for distribution, fix in itertools.product(READ, FIXES):
        for version, prints in scan(distribution).items():
            learn(known, fix, distribution, prints, f"{version}, read")
    return {"known": known, "fixed": fixed, "traits": {name: answers(*trait) for name, trait in TRAITS.items()}}


def answers(function: str, word: str) -> dict[str, bool]:
    """For each fingerprint of the function, with and without our diffs, whether its code has this word."""
    distribution, name = function.partition(".")[0], function.partition(":")[2]
    states = [(version, ()) for version in scan(distribution)]
    newest = print_of(function, distribution, *states[-1])
    for series in (series for series in patches.all_series() if series.startswith(distribution)):
        states += [(series.split("/")[1], subset) for subset in subsets(editors_of(series, function))]
    found = {}
    for state in states:
        if (key := print_of(function, distribution, *state)) not in found:
            code = upstream_code.definition(source_of(function, distribution, *state), name)
            found[key] = code is not None and word in re.findall(r"\w+", ast.unparse(code))
    return {**found, pins.NEWEST: found[newest]}


def support_table(releases: dict[str, dict[str, Prints]], sweep: list[dict], table: dict) -> str:
    lines = ["| Package | Releases | Known to hfsavefix | Scenarios ran on |", "|---|---|---|---|"]
    for distribution, versions in releases.items():
        ran = sorted({run[distribution] for run in sweep if distribution in run}, key=key)

        def row(version: str, distribution: str = distribution) -> tuple[list[str], tuple[int, ...]]:
            prints = releases[distribution][version]
            unknown = [
                f"`{fix}`"
                for fix, known in table["known"].items()
                if any(prints[function] not in known.get(function, ()) for function in functions_in(distribution, fix))
            ]
            return unknown, key(version)[:1]

        for (unknown, _), group in itertools.groupby(versions, key=row):
            group = list(group)
            span = group[0] if len(group) == 1 else f"{group[0]} to {group[-1]} ({len(group)} releases)"
            is_known = f"not for {', '.join(unknown)}" if unknown else "yes"
            lines.append(f"| {distribution} | {span} | {is_known} | {', '.join(v for v in ran if v in group)} |")
    return "\n".join(lines)


def main() -> None:
    releases = {distribution: scan(distribution) for distribution in OLDEST}
    sweep = json.loads(SWEEP.read_text())
    table = build(releases, sweep)
    Path(pins.TABLE).write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
    page, marker = ROOT / "docs/evidence.md", "<!-- generated by tools/pins.py -->"
    before, _, after = page.read_text().split(marker)
    page.write_text(f"{before}{marker}\n{support_table(releases, sweep, table)}\n{marker}{after}")


if __name__ == "__main__":
    main()
