"""Finds a model's family, and builds its decoder."""

from typing import Any

import torch

from ...patches.quantised.matrices import UnknownWeights, matrix_of
from ..decoder.layers import Decoder
from .family import Family
from .gemma3 import GEMMA3
from .gemma4 import GEMMA4
from .llama import LLAMA, SMOLVLM
from .others import other_family
from .qwen2 import QWEN2, QWEN2_5
from .qwen3 import QWEN3
from .qwen3_5 import QWEN3_5
from .reader import Declined, Reader

FAMILIES = [LLAMA, SMOLVLM, QWEN2, QWEN2_5, QWEN3, QWEN3_5, GEMMA3, GEMMA4]


def family_of(config: Any) -> Family:
    return next((family for family in FAMILIES if config.model_type in family.model_types), None) or other_family(
        config
    )


def is_text_only(config: Any) -> bool:
    return config.model_type in family_of(config).text_only


def read_decoder(model: Any, dtype: torch.dtype) -> Decoder:
    family = family_of(model.config)
    if family.read_layer is None:
        raise Declined(f"it does not know {model.config.model_type} models")
    try:
        read = Reader(model, family.norm_style)
        if any(kind in str(read.text.rotary_emb.rope_type) for kind in ("dynamic", "longrope")):
            raise Declined("its RoPE frequencies change with the length")
        decoder = Decoder(
            embed=read.text.embed_tokens,
            per_layer_inputs=read.per_layer_inputs,
            rope_table=read.rope_table,
            layers=[family.read_layer(read, index) for index in range(len(read.text.layers))],
            norm=read.norm(read.text.norm),
            head=matrix_of(model.lm_head),
            logit_cap=getattr(read.config, "final_logit_softcapping", None),
            dtype=dtype,
            deepstack_levels=len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ())),
        )
    except UnknownWeights as error:
        raise Declined(str(error)) from error
    except AttributeError as error:
        raise Declined(f"its layers are not laid out as expected ({error})") from error
    if unread := read.unread():
        raise Declined(f"it would leave out the weight {unread[0]}")
    return decoder
