"""What little is known of the models that only transformers' `generate` runs."""

from typing import Any

from ...patches.attention.patch import Adapters
from ..media.budget import Budget
from .family import THINK_TAGS, Family
from .gemma3 import GEMMA3, FixedBudget
from .gemma4 import GEMMA4, SoftTokenBudget
from .qwen2 import QwenBudget
from .qwen3 import advice

# These compute something else under any name but "sdpa" or "eager", or have attention of their own.
_OWN_ATTENTION = ("minimax_m3", "timm_", "qwen2_5_omni")
_BUDGETS = {"paligemma": FixedBudget, "gemma4": SoftTokenBudget, "qwen": QwenBudget}


def other_family(config: Any) -> Family:
    kind = config.model_type
    text = config.get_text_config().model_type
    return Family(
        adapters=Adapters(leaves_alone=lambda part: part.model_type.startswith(_OWN_ATTENTION)),
        budget=next((budget for name, budget in _BUDGETS.items() if kind.startswith(name)), Budget),
        reasoning=(THINK_TAGS, *GEMMA4.reasoning),
        unsafe_dtypes=GEMMA3.unsafe_dtypes if text.startswith(("gemma3", "gemma4")) else (),
        tuned_to_chat=kind.startswith(("qwen", "gemma")),
        places_images=kind in ("blip-2", "instructblip", "florence2"),
        needs_image=kind == "paligemma",
        sampling_advice=advice if kind.startswith("qwen3") else Family.sampling_advice,
    )
