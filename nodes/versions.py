"""What to upgrade. Imports nothing of ComfyUI's node API, which an old ComfyUI lacks."""

import re
import sys
from importlib import import_module
from typing import Any

OLDEST_COMFYUI = "0.30.0"
OLDEST_LIBRARIES = {"transformers": "5.17", "huggingface-hub": "1.31"}

_OUTPUTS = {
    "FoveaLoadModel": ("FOVEA_VLM",),
    "FoveaGenerate": ("STRING", "STRING", "STRING", "FOVEA_HISTORY"),
    "FoveaCaptionFolder": ("STRING", "STRING", "STRING"),
    "FoveaReviewCaptions": (),
    "FoveaDetect": ("BOUNDING_BOX", "MASK", "IMAGE", "STRING", "STRING"),
    "FoveaCompareBackends": ("IMAGE", "STRING"),
    "FoveaWording": ("FOVEA_WORDING",),
    "FoveaEnhancePrompt": ("STRING", "STRING"),
    "FoveaJsonField": ("STRING", "INT", "FLOAT", "BOOLEAN"),
}


def _older(version: str, oldest: str) -> bool:
    have, need = ([int(number) for number in re.findall(r"\d+", text)] for text in (version, oldest))
    return have < need


def library_problem() -> str | None:
    for package, oldest in OLDEST_LIBRARIES.items():
        # The version that runs: one that pip installed since then needs a restart.
        version = import_module(package.replace("-", "_")).__version__
        if _older(version, oldest):
            wanted = " ".join(f'"{name}>={bound}"' for name, bound in OLDEST_LIBRARIES.items())
            return (
                f"Fovea needs {package} {oldest} or newer, and this is {version}. "
                f'Stop ComfyUI, run "{sys.executable}" -m pip install {wanted} and start it again.'
            )
    return None


def comfyui_problem() -> str | None:
    try:
        from comfyui_version import __version__ as version
    except ImportError:
        version = "0.3 or older"
    if not _older(version, OLDEST_COMFYUI):
        return None
    return f"Fovea needs ComfyUI {OLDEST_COMFYUI} or newer, and this is {version}. Update ComfyUI and start it again."


def notice_nodes(problem: str) -> dict[str, type]:
    """Nodes under our ids, on the API that every ComfyUI has, which say what is wrong."""

    class Notice:
        CATEGORY = "Fovea"
        DESCRIPTION = problem
        FUNCTION = "refuse"
        OUTPUT_NODE = True

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {}}

        def refuse(self, **_: Any) -> None:
            raise RuntimeError(problem)

    return {name: type(name, (Notice,), {"RETURN_TYPES": outputs}) for name, outputs in _OUTPUTS.items()}
