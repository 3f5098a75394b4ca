"""One spelling for a tensor's name, whichever tool or version of transformers saved it."""

import re

_WRAPPERS = re.compile(r"^(text_encoders\.\w+\.transformer\.)?((base_model|model|language_model|text_model)\.)*")
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"^(vision_tower\.)?vision_model\.": "vision_tower.",
        # Gemma 4, whose parts ComfyUI and transformers each name in their own way.
        r"\.(linear|multimodal_embedder)\.": ".",
        r"^vision_embedder\.|^vision_tower\.(?=patch_ln|patch_dense|pos_)": "embed_vision.",
        r"^multi_modal_projector\.(?=embedding_projection)": "embed_vision.",
        r"^audio_model\.": "audio_tower.",
        r"^audio_projector\.": "embed_audio.",
    }.items()
]


def bare_name(key: str) -> str:
    """Such as `layers.0.mlp.up_proj.weight`, `visual.merger.norm.bias` or `lm_head.weight`."""
    name = _WRAPPERS.sub("", key)
    for pattern, spelling in _SPELLINGS:
        name = pattern.sub(spelling, name)
    return name
