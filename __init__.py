"""Fovea: fast vision-language models for ComfyUI. Importing this loads nothing heavy."""

from typing import Any

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes.extension import FoveaExtension

    return FoveaExtension()


def __getattr__(name: str) -> Any:
    if name == "load":
        from .engine.vlm import load

        return load
    if name == "Captioner":
        from .engine.tasks.captioner import Captioner

        return Captioner
    if name in ("Request", "Reply", "Turn"):
        from .engine import request

        return getattr(request, name)
    if name == "NODE_CLASS_MAPPINGS":  # where this exists, ComfyUI takes it in place of comfy_entrypoint
        from .nodes.versions import comfyui_problem, notice_nodes

        if problem := comfyui_problem():
            return notice_nodes(problem)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
