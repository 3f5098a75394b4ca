"""Finds a model's family, and builds its decoder."""

from typing import Any

import torch
import transformers

from ...patches.quantised.matrices import UnknownWeights, matrix_of
from ..decoder.layers import Decoder
from .family import Family
from .gemma3 import GEMMA3
from .gemma4 import GEMMA4, GEMMA4_ASSISTANT
from .joycaption import JOYCAPTION
from .llama import LLAMA, SMOLVLM
from .others import other_family
from .qwen2 import QWEN2, QWEN2_5
from .qwen3 import QWEN3
from .qwen3_5 import QWEN3_5
from .reader import Declined, Reader

FAMILIES = [LLAMA, SMOLVLM, JOYCAPTION, QWEN2_5, QWEN2, QWEN3_5, QWEN3, GEMMA3, GEMMA4, GEMMA4_ASSISTANT]
BLUEPRINTS = [family.blueprint for family in FAMILIES if family.blueprint]  # a file gets the first that suits it


def family_of(config: Any) -> Family:
    own = (family for family in FAMILIES if config.model_type in family.model_types and family.includes(config))
    return next(own, None) or other_family(config)


def is_text_only(config: Any) -> bool:
    return config.model_type in family_of(config).text_only


def model_class_of(config: Any) -> Any:
    """None for a model that is neither image-text nor one of our language models."""
    text, images = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    classes: Any = text if is_text_only(config) else images
    return classes[type(config)] if type(config) in classes else None  # noqa: SIM401 (its `get` wants a default)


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
            has_tied_head=_share_memory(model.lm_head, read.text.embed_tokens),
            table=read.plain_table(),
            deepstack_levels=len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ())),
        )
    except UnknownWeights as error:
        raise Declined(str(error)) from error
    except AttributeError as error:
        raise Declined(f"its layers are not laid out as expected ({error})") from error
    if unread := read.unread():
        raise Declined(f"it would leave out the weight {unread[0]}")
    return decoder


def _share_memory(one: torch.nn.Module, other: torch.nn.Module) -> bool:
    addresses = [{each.untyped_storage().data_ptr() for each in module.parameters()} for module in (one, other)]
    return bool(addresses[0] & addresses[1])
