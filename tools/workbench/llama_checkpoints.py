"""A tiny Llama 3.1, alone and as the language model of a JoyCaption, with the markup and settings of each."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from .checkpoints import _built_once
from .checkpoints.random_weights import random_model
from .checkpoints.vocabulary import _byte_level

LLAMAS = ("llama", "joycaption")
_BEFORE, _IMAGE, _AFTER = (f"<|reserved_special_token_{number}|>" for number in (70, 69, 71))
_BEGIN, _STOPS = "<|begin_of_text|>", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_TEXT = dict(num_hidden_layers=2, hidden_size=512, intermediate_size=384, num_attention_heads=4, num_key_value_heads=1)
_VISION = dict(num_hidden_layers=3, hidden_size=144, intermediate_size=256, num_attention_heads=2, image_size=70)


def tiny_llama(name: str) -> Path:
    """One of LLAMAS. Shared between tests: copy it before changing it."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    return _built_once(f"{name}-{version}", lambda folder: _save(name == "joycaption", folder))


def _save(sees: bool, folder: Path) -> None:
    tokenizer = _tokenizer()
    rope = _ROPE | dict(original_max_position_embeddings=8192)
    text = _TEXT | dict(vocab_size=1024, rms_norm_eps=1e-5, max_position_embeddings=131072, rope_parameters=rope)
    config: Any = hf.AutoConfig.for_model("llama", **text)
    processor, tokenizer.chat_template = tokenizer, _template(sees)
    if sees:
        vision = hf.AutoConfig.for_model("siglip_vision_model", patch_size=14, **_VISION)
        common: dict[str, Any] = dict(vision_feature_select_strategy="full")
        image = tokenizer.convert_tokens_to_ids(_IMAGE)
        config = hf.LlavaConfig(vision_config=vision, text_config=config, image_token_index=image, **common)
        images = hf.SiglipImageProcessor(size=dict(height=70, width=70), resample=1)
        common |= dict(patch_size=14, chat_template=tokenizer.chat_template, image_token=_IMAGE)
        processor = hf.LlavaProcessor(images, tokenizer, **common)
    words = set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder)
    model = random_model(config, torch.device("cpu"), torch.bfloat16, words)
    stops = tokenizer.convert_tokens_to_ids(_STOPS)
    model.generation_config = hf.GenerationConfig(
        do_sample=True, temperature=0.6, top_p=0.9, eos_token_id=stops, stop_loops=False
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _tokenizer() -> Any:
    backend = Tokenizer(models.BPE(**_byte_level(992), ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    marks = [_BEGIN, *_STOPS, "<|start_header_id|>", "<|end_header_id|>", _IMAGE, _BEFORE, _AFTER]
    backend.add_special_tokens([AddedToken(mark, special=True, normalized=False) for mark in marks])
    backend.post_processor = processors.TemplateProcessing(f"{_BEGIN} $A", special_tokens=[(_BEGIN, 992)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_BEGIN, eos_token=_STOPS[-1])


def _template(sees: bool) -> str:
    """JoyCaption's takes strings, and itself puts one image before the first question."""
    image = f"{{% if turn.role == 'user' and not seen.user %}}{_BEFORE}{_IMAGE}{_AFTER}{{% set seen.user = true %}}"
    return (
        "{% set seen = namespace(user=false) %}{{ bos_token }}{% for turn in messages %}"
        "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
        + (image + "{% endif %}" if sees else "")
        + "{{ turn.content.lstrip() }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    )
