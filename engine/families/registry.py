"""Finds a model's family, and builds its decoder."""

from typing import Any

import torch

from ...patches.quantised.matrices import UnknownWeights, matrix_of
from ..decoder.layers import Decoder
from . import gemma3, gemma4, qwen, qwen3_5
from .reader import Declined, Reader

FAMILIES = {model_type: family for family in (qwen, qwen3_5, gemma3, gemma4) for model_type in family.MODEL_TYPES}


def read_decoder(model: Any, dtype: torch.dtype) -> tuple[Decoder, Reader]:
    family = FAMILIES.get(model.config.model_type)
    if family is None:
        raise Declined(f"it does not know {model.config.model_type} models")
    try:
        read = Reader(model, family.NORM_STYLE)
        if any(kind in str(read.text.rotary_emb.rope_type) for kind in ("dynamic", "longrope")):
            raise Declined("its RoPE frequencies change with the length")
        decoder = Decoder(
            embed=read.embed,
            rope_table=read.rope_table,
            layers=[family.read_layer(read, index) for index in range(len(read.text.layers))],
            norm=read.norm(read.text.norm),
            head=matrix_of(model.lm_head),
            logit_cap=getattr(read.config, "final_logit_softcapping", None),
            dtype=dtype,
        )
    except UnknownWeights as error:
        raise Declined(str(error)) from error
    except AttributeError as error:
        raise Declined(f"its layers are not laid out as expected ({error})") from error
    if unread := read.unread():
        raise Declined(f"it would leave out the weight {unread[0]}")
    return decoder, read
