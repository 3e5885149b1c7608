"""Works on the series in `patches/`, which are never edited by hand.

python tools/patches.py edit transformers/5.27.1            a repository with one commit per patch
python tools/patches.py export transformers/5.27.1          its commits, back into patches/
python tools/patches.py rebase transformers/5.27.1 5.28.0   the same commits on a new release, exported
python tools/patches.py follow                              rebase onto each installed release that is newer
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from releases import CACHE, ROOT, UPSTREAMS, key, unpack

PATCHES = ROOT / "patches"
NOT_RELEASED = ("tests/", "docs/")  # in upstream's repository, but in no wheel


class Hunk(NamedTuple):
    file: str
    start: int  # its first line once applied, from 0
    heading: str
    lines: list[str]  # each begins with " ", "+" or "-"

    def text(self, signs: str) -> list[str]:
        return [line[1:] for line in self.lines if line[0] in signs]


def git(tree: Path, *arguments: object) -> str:
    # Without the ceiling, git would find this project's repository above the tree, and patch nothing.
    env = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tree.parent)}
    identity = [
        "-c",
        "user.name=hfsavefix",
        "-c",
        "user.email=hfsavefix@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    done = subprocess.run(["git", *identity, *map(str, arguments)], cwd=tree, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"git {arguments[0]} failed in {tree}:\n{done.stdout}{done.stderr}")
    return done.stdout


def all_series() -> list[str]:
    return sorted(str(path.parent.relative_to(PATCHES)) for path in PATCHES.glob("*/*/series"))


def patches_of(series: str) -> list[Path]:
    listing = PATCHES / series / "series"
    return [listing.with_name(name) for name in listing.read_text().split()] if listing.exists() else []


def fix_of(patch: Path) -> str:
    return re.search(r"^Fix: (.+)$", patch.read_text(encoding="utf-8"), re.MULTILINE)[1]


def name_of(patch: Path) -> str:
    return f"{patch.parents[1].name}/{patch.stem[5:]}"


def needs_of(patch: Path) -> list[str]:
    """The names of the patches in its `Needs:` trailer. One of the same upstream stands there without the upstream."""
    trailer = re.search(r"^Needs: (.+)$", patch.read_text(encoding="utf-8"), re.MULTILINE)
    names = trailer[1].split() if trailer else []
    return [name if "/" in name else f"{patch.parents[1].name}/{name}" for name in names]


def with_needs(chosen: Iterable[Path]) -> list[Path]:
    """These patches of one series, and those of it that they need, in order."""
    found = set(chosen)
    for patch in list(found):
        names = needs_of(patch)
        found.update(with_needs(other for other in patch.parent.glob("*.patch") if name_of(other) in names))
    return sorted(found)


def hunks(patch: Path) -> list[Hunk]:
    found = []
    for section in patch.read_text(encoding="utf-8").split("\ndiff --git ")[1:]:
        header, *parts = re.split(r"^@@ \S+ \+(\d+)\S* @@ ?(.*)\n", section, flags=re.MULTILINE)
        file = re.search(r"^\+\+\+ b/(.+)$", header, re.MULTILINE)[1]
        for start, heading, body in zip(parts[::3], parts[1::3], parts[2::3]):
            found.append(Hunk(file, int(start) - 1, heading, [f"{line}\n" for line in body.split("\n") if line]))
    return found


def applied(source: str, file: str, patches: Sequence[Path]) -> str:
    """One file with these patches, without the cost of a checkout."""
    for hunk in (hunk for patch in patches for hunk in hunks(patch) if hunk.file == file):
        before = "".join(hunk.text(" -"))
        if source.count(before) != 1:
            raise RuntimeError(f"the hunk at {file}:{hunk.start + 1} fits {source.count(before)} places")
        source = source.replace(before, "".join(hunk.text(" +")))
    return source


def stand_ins(series: str) -> dict[str, str]:
    """For each test and doc file that the series edits, the lines that its hunks quote, each at its own number."""
    files: dict[str, list[str]] = {}
    for hunk in reversed([hunk for patch in patches_of(series) for hunk in hunks(patch)]):
        if hunk.file.startswith(NOT_RELEASED):
            lines, end = files.setdefault(hunk.file, []), hunk.start + len(hunk.text(" +"))
            lines += ["# ...\n"] * (end - len(lines))
            lines[hunk.start : end] = hunk.text(" -")
            if hunk.heading and f"{hunk.heading}\n" not in lines and lines[hunk.start - 1] == "# ...\n":
                lines[hunk.start - 1] = f"{hunk.heading}\n"
    return {file: "".join(lines) for file, lines in files.items() if lines}


def checkout(series: str, tree: Path, patches: Sequence[Path] = (), merge: bool = False, like: str = "") -> Path:
    """Make `tree` the series' base release, at its repository's paths, plus these patches. Returns the import root.

    The tag `base` is the release, with the stand-ins of this series or of the series `like`.
    """
    distribution, version = series.split("/")
    import_root = tree / UPSTREAMS[distribution][1]
    if not (tree / ".git").exists():
        shutil.rmtree(tree, ignore_errors=True)
        unpack(distribution, version, import_root)
        git(tree, "init", "-q")
        (tree / ".git/info").mkdir(exist_ok=True)
        (tree / ".git/info/exclude").write_text("__pycache__/\n")
        git(tree, "add", "-A")
        git(tree, "commit", "-qm", f"{distribution} {version}")
    shutil.rmtree(tree / ".git/rebase-apply", ignore_errors=True)
    git(tree, "reset", "-q", "--hard", git(tree, "rev-list", "--max-parents=0", "HEAD").strip())
    for file, text in stand_ins(like or series).items():
        (tree / file).parent.mkdir(parents=True, exist_ok=True)
        (tree / file).write_text(text, encoding="utf-8")
        git(tree, "add", file)
    git(tree, "commit", "-qm", "Stand-ins for the files that the release lacks", "--allow-empty")
    git(tree, "tag", "-f", "base")
    if patches:
        git(tree, "am", "-q", *(["--3way"] if merge else []), *patches)
        if not git(tree, "diff", "--stat", "base"):
            raise RuntimeError(f"{series} applied, but changed nothing")
    return import_root


def work_tree(series: str) -> Path:
    return CACHE / "edit" / series


def edit(series: str) -> None:
    tree = work_tree(series)
    if not (tree / ".git").exists():  # never reset a tree that may hold work
        checkout(series, tree, patches_of(series))
    print(f"{tree} has one commit per patch. Amend them, then run: python tools/patches.py export {series}")


def export(series: str) -> None:
    """Each commit's `Fix:` trailer names its file, with its `Part:` if the fix takes several patches."""
    tree, folder = work_tree(series), PATCHES / series
    texts = {}
    for commit in git(tree, "rev-list", "--reverse", "base..HEAD").split():
        text = git(tree, "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature", "--full-index", commit)
        name = "-".join(re.findall(r"^(?:Fix|Part): ([\w-]+)$", text, re.MULTILINE))
        if "\nFix: " not in text:
            raise RuntimeError(f"commit {commit[:8]} in {tree} has no `Fix: <id>` trailer")
        texts[f"{len(texts) + 1:04d}-{name}.patch"] = text
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, text in {**texts, "series": "".join(f"{name}\n" for name in texts)}.items():
        (folder / name).write_text(text)
    print(f"wrote {len(texts)} patches to {folder}")


def rebase(series: str, version: str) -> None:
    new = f"{series.split('/')[0]}/{version}"
    if work_tree(new).exists():
        raise RuntimeError(f"{work_tree(new)} exists. Export it, or remove it.")
    old_tree = CACHE / "base" / series
    checkout(series, old_tree, patches_of(series))
    checkout(new, work_tree(new))
    git(work_tree(new), "fetch", "-q", "--no-tags", old_tree, "HEAD")  # the blobs that a three-way merge needs
    try:
        checkout(new, work_tree(new), patches_of(series), merge=True, like=series)
    except RuntimeError as error:
        raise RuntimeError(f"{error}\nResolve it there, `git am --continue`, then export {new}.") from error
    export(new)


def follow() -> None:
    for distribution in UPSTREAMS:
        newest = max((s for s in all_series() if s.startswith(f"{distribution}/")), key=key)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if key(installed := importlib.metadata.version(distribution)) > key(newest):
                rebase(newest, installed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command in (edit, export, rebase, follow):
        subparser = commands.add_parser(command.__name__)
        subparser.set_defaults(command=command)
        if command is not follow:
            subparser.add_argument("series", metavar="UPSTREAM/VERSION")
        if command is rebase:
            subparser.add_argument("version", metavar="NEW_VERSION")
    arguments = vars(parser.parse_args())
    if arguments.get("series", "transformers").partition("/")[0] not in UPSTREAMS:
        parser.error(f"UPSTREAM is one of {', '.join(UPSTREAMS)}")
    try:
        arguments.pop("command")(**arguments)
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
