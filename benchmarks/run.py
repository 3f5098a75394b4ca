"""Runs the benchmark on a GPU: full-size architectures with random weights, and every rival in the same run."""

import argparse
import importlib
import json
import logging
import os
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

GROUPS = "caption", "compile", "kernels", "families", "batch", "lowbit"


def prepare() -> None:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")  # ComfyUI's
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
    from workbench.offline import use_bundle
    from workbench.pack import load_pack

    logging.disable(logging.WARNING)  # every caption is truncated at its token limit, on purpose
    use_bundle()
    load_pack()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    arguments = parser.parse_args()
    prepare()
    import torch

    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "weights": "random",
        "failed": [],
        "raw": {},
    }
    for name in (group for group in GROUPS if group in (arguments.only or GROUPS)):
        started = perf_counter()
        try:
            found = importlib.import_module(f"{name}_group").run()
        except (Exception, SystemExit):  # the other groups are still worth their figures
            traceback.print_exc()
            results["failed"].append(name)
            found = {"raw": None}
        results["raw"][name] = found.pop("raw")
        results |= found
        arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
        print(f"{name} ({perf_counter() - started:.0f} s): {json.dumps(found)}", flush=True)
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()
