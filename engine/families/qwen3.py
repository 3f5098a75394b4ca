"""Qwen3 and Qwen3-VL, dense and with experts."""

from dataclasses import replace

from ..decoder.sampler import Sampling
from .family import BoxConvention
from .qwen2 import LOCATE, QWEN2
from .qwen_files import QWEN3_FILES

# From Qwen's model cards, by whether it thinks. The first is their one setting that needs no presence penalty.
GUIDE = {True: Sampling(0.6, 20, 0.95), False: Sampling(0.7, 20, 0.8)}


def advice(own: Sampling, samples: bool, thinks: bool) -> tuple[Sampling, str] | None:
    if thinks or own not in (Sampling(0.6, 20, 0.95), Sampling(1.0, 20, 0.95)):
        return None
    return GUIDE[thinks], "The model's own sampling settings are meant for thinking, so those of Qwen's guide were used"


QWEN3 = replace(
    QWEN2,
    model_types=("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
    text_only=("qwen3", "qwen3_moe"),
    blueprint=QWEN3_FILES,
    boxes=BoxConvention(LOCATE, "bbox_2d"),
    sampling_advice=advice,
    presence_penalties=((GUIDE[False], 1.5),),
)
