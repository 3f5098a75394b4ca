"""Every name that Fovea takes from transformers beyond its documented interface. None has a public equal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import Tokenizer
from transformers import vision_utils as vision_utils
from transformers.core_model_loading import ConversionOps as ConversionOps
from transformers.masking_utils import sdpa_mask as sdpa_mask
from transformers.models.gemma4 import image_processing_gemma4
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as smart_resize

get_aspect_ratio_preserving_size = image_processing_gemma4.get_aspect_ratio_preserving_size
# Of a config. The public setter validates and walks the whole model, which takes milliseconds.
ATTENTION_NAME = "_attn_implementation_internal"


def written_for_sdpa(part: Any) -> bool:
    return bool(part._supports_sdpa)


def takes_backends(part: Any) -> bool:
    return bool((part._supports_sdpa or part._supports_attention_backend) and part._can_set_attn_implementation())


def has_plain_experts(module: Any) -> bool:
    """Whether this is two stacks of (outputs, inputs) matrices that compute down(activation(gate) * up)."""
    gate = getattr(type(module), "_apply_gate", None)
    return (
        getattr(gate, "__name__", "") == "_default_apply_gate"
        and all(hasattr(module, name) for name in ("gate_up_proj", "down_proj", "act_fn"))
        and not (module.has_bias or module.is_transposed or getattr(module, "has_post_expert_norm", False))
        and module.is_concatenated
    )


@contextmanager
def handed_over(backend: Tokenizer) -> Iterator[None]:
    """transformers copies the tokenizer that it is given, through JSON, which takes longer than building it."""
    vars(backend)["__deepcopy__"] = lambda _: backend
    try:
        yield
    finally:
        del vars(backend)["__deepcopy__"]
