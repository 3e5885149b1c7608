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
from collections.abc import Sequence
from pathlib import Path

from releases import CACHE, ROOT, UPSTREAMS, key, unpack

PATCHES = ROOT / "patches"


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


def checkout(series: str, tree: Path, patches: Sequence[Path] = (), merge: bool = False) -> Path:
    """Make `tree` the series' base release, at its repository's paths, plus these patches. Returns the import root."""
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
        git(tree, "tag", "base")
    shutil.rmtree(tree / ".git/rebase-apply", ignore_errors=True)
    git(tree, "reset", "-q", "--hard", "base")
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
    """Each commit's `Fix:` trailer names its file."""
    tree, folder = work_tree(series), PATCHES / series
    texts = {}
    for commit in git(tree, "rev-list", "--reverse", "base..HEAD").split():
        text = git(tree, "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature", "--full-index", commit)
        fix = re.search(r"^Fix: ([\w-]+)$", text, re.MULTILINE)
        if not fix:
            raise RuntimeError(f"commit {commit[:8]} in {tree} has no `Fix: <id>` trailer")
        texts[f"{len(texts) + 1:04d}-{fix[1]}.patch"] = text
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
        checkout(new, work_tree(new), patches_of(series), merge=True)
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
