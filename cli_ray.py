"""`fovea caption --ray`. This process imports no PyTorch: the workers load the model."""

import argparse
import os
from functools import partial
from typing import Any

from .cli_model import load_model
from .cli_parts import Status, say
from .engine.tasks.dataset_survey import Survey
from .engine.tasks.ray_folder import RayCaptioning
from .engine.tasks.ray_session import check_ray, ray_session
from .errors import FoveaError

_PLACES = {"model": "", "mmproj": "auto", "lora": "none", "draft_model": "none"}  # each with the word that is no path


def check_ray_flags(flags: argparse.Namespace) -> None:
    check_ray(flags.ray)
    if flags.device not in ("auto", "cpu"):
        raise FoveaError(
            f"With --ray, --device is auto or cpu, not {flags.device}. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )


def caption_on_ray(survey: Survey, flags: argparse.Namespace) -> dict[str, Any]:
    with ray_session(flags.ray):
        captioning, status = RayCaptioning(survey, use_gpus=flags.device == "auto"), Status()
        number, threads, on_gpu = captioning.workers
        each = "a GPU" if on_gpu else f"{threads} CPU {'core' if threads == 1 else 'cores'}"
        say(f"Loading the model in {number} Ray {'worker' if number == 1 else 'workers, each'} with {each}.")
        # Not auto, which would take the CPU unnoticed where PyTorch cannot use the GPU that Ray gave it.
        theirs = vars(flags) | _whole_paths(flags) | {"device": "gpu:0" if on_gpu else "cpu"}
        with status.following(partial(captioning.status, ", ")) as show:
            report = captioning.run(partial(load_model, argparse.Namespace(**theirs)), show)
    return report | {"model": flags.model}


def _whole_paths(flags: argparse.Namespace) -> dict[str, str]:
    """Workers have another current folder."""
    typed = {name: os.path.expanduser(getattr(flags, name).strip().strip("\"'")) for name in _PLACES}
    return {
        name: os.path.abspath(path) for name, path in typed.items() if path != _PLACES[name] and os.path.exists(path)
    }
