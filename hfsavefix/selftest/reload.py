"""Loads a saved folder with stock `from_pretrained`, in a process that has never imported hfsavefix."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any


def inspect(folder: Path, base: Path, live: Path, vocabulary: int | None) -> dict[str, Any]:
    import torch
    import transformers

    weights = [path for pattern in ("*model*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern)]
    if not weights:
        return {"symptom": "no weights" if folder.exists() else "no folder"}
    is_adapter = (folder / "adapter_config.json").exists()
    if not is_adapter and not (folder / "config.json").exists():  # from_pretrained would build a default 7B model
        return {"symptom": "no config"}
    model_class = getattr(transformers, json.loads((base / "config.json").read_text())["architectures"][0])
    try:
        model, report = model_class.from_pretrained(base if is_adapter else folder, output_loading_info=True)
        if is_adapter:
            import peft

            if vocabulary:
                model.resize_token_embeddings(vocabulary)
            model = peft.PeftModel.from_pretrained(model, folder)
    except Exception as error:
        return {"symptom": "does not load", "error": repr(error)}
    if report["missing_keys"] or report["unexpected_keys"]:
        return {
            "symptom": "random weights",
            "keys": sorted(report["unexpected_keys"]) + sorted(report["missing_keys"]),
        }
    recorded = torch.load(live, weights_only=True)
    with torch.no_grad():
        logits = model.float().eval()(**recorded["inputs"])["logits"]
    return {"symptom": None, "difference": float((logits - recorded["logits"]).abs().max())}


def main() -> None:
    job = json.loads(sys.argv[1])
    result = inspect(Path(job["saved"]), Path(job["base"]), Path(job.get("live", "live.pt")), job.get("vocabulary"))
    if "hfsavefix" in sys.modules:
        raise RuntimeError("hfsavefix was imported, so this load proves nothing")
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
