"""A push only adds files. This also removes the repository's older weights, which would load in place of the new."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationDelete, HfApi
from transformers import Trainer

from hfsavefix import context
from hfsavefix.context import Kind
from hfsavefix.formats import folder as folders
from hfsavefix.formats import shadows
from hfsavefix.formats.folder import ADAPTER_CONFIG


def without_stale(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for Trainer's call of `upload_folder`, such that its commit also deletes stale files."""
    folder, now = Path(arguments["folder_path"]), context.current()
    present = pushed = _weights_in(folder)
    if now.kind is Kind.CHECKPOINT and now.folder is not None and now.folder.is_dir():
        # Trainer has copied the checkpoint's weights to `output_dir`, where an earlier save's may still be.
        pushed = _weights_in(now.folder)
    stale = shadows.preferred_to(pushed) if pushed <= present else []
    if not stale or arguments.get("delete_patterns"):
        return dict(arguments)
    ignored = [*(arguments.get("ignore_patterns") or ()), *sorted((present - pushed).intersection(stale))]
    return {**arguments, "ignore_patterns": ignored, "delete_patterns": stale}  # it spares what it uploads


def remove_stale(trainer: Trainer) -> None:
    """Deletes the stale files in a commit of its own, after a push that no wrapper has seen."""
    pushed, api = _weights_in(Path(trainer.args.output_dir or "")), HfApi(token=trainer.args.hub_token)
    repository: dict[str, Any] = {
        "repo_id": trainer.hub_model_id,
        "revision": getattr(trainer.args, "hub_revision", None),
    }
    if stale := sorted(set(api.list_repo_files(**repository)).intersection(shadows.preferred_to(pushed)) - pushed):
        deletions = [CommitOperationDelete(name) for name in stale]
        api.create_commit(**repository, operations=deletions, commit_message="Remove the replaced weights")


def _weights_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if folders.is_weight_file(path) or path.name == ADAPTER_CONFIG}
