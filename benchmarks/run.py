"""Runs the benchmark on a GPU: full-size architectures with random weights, and every rival in the same run."""

import argparse
import importlib
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

# `caption` times a process that has compiled nothing, and `rivals` leaves large files in memory.
GROUPS = sorted(
    (file.stem.removesuffix("_group") for file in Path(__file__).parent.glob("*_group.py")),
    key=lambda name: (name != "caption", name == "rivals", name),
)


def prepare() -> None:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")  # ComfyUI's
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
    from workbench.offline import use_bundle
    from workbench.pack import load_pack

    logging.disable(logging.WARNING)  # every caption is truncated at its token limit, on purpose
    use_bundle()
    load_pack()


def named_server(text: str) -> tuple[str, str]:
    loopback = r"http://(?:127\.0\.0\.1|localhost|\[::1\]):\d+(?:/v1)?/?"
    if found := re.fullmatch(rf"(?!fovea|core=|llama_cpp)(\w+)=({loopback})", text):
        return found[1], found[2]
    raise argparse.ArgumentTypeError("give a name of its own and a port on this machine: vllm=http://127.0.0.1:8000")


def figures(name: str, arguments: argparse.Namespace) -> Iterable[dict[str, Any]]:
    """A group's results, once or each time that they grow."""
    group = importlib.import_module(f"{name}_group")
    found = group.run(dict(arguments.rival), arguments.slots) if name == "rivals" else group.run()
    return [found] if isinstance(found, dict) else found


def record(name: str, group: Callable[[], Iterable[dict[str, Any]]], results: dict[str, Any], file: Path) -> None:
    started, failed_before = perf_counter(), list(results["failed"])
    found: dict[str, Any] = {}
    results["raw"][name] = None
    try:
        for found in group():
            results["raw"][name] = found.pop("raw")
            results |= found | {"failed": failed_before + found.get("failed", [])}
            file.write_text(json.dumps(results, indent=1), encoding="utf-8")
    except (Exception, SystemExit):  # the other groups are still worth their figures
        traceback.print_exc()
        results["failed"].append(name)
        file.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(f"{name} ({perf_counter() - started:.0f} s): {json.dumps(found)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--json", type=Path, metavar="FILE")
    action.add_argument("--prepare", action="store_true", help="only write the files that `rivals` needs")
    parser.add_argument(
        "--rival",
        action="append",
        type=named_server,
        default=[],
        metavar="NAME=URL",
        help="a further rival: an OpenAI-style server on loopback that serves the checkpoint of --prepare",
    )
    parser.add_argument("--slots", nargs="*", type=int, default=[64, 128], help="llama-server's, to try on the folder")
    arguments = parser.parse_args()
    prepare()
    import torch

    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    if arguments.prepare:
        from rival_files import Workload

        return Workload().prepare()
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "weights": "random",
        "failed": [],
        "raw": {},
    }
    for name in (group for group in GROUPS if group in (arguments.only or GROUPS)):
        record(name, partial(figures, name, arguments), results, arguments.json)
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()
