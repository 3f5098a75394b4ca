"""What the tests of the attention backends share, on the CPU and on a GPU."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as hf
from PIL import Image
from torch import Tensor

from fovea_vlm.engine.families.registry import family_of
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.attention.patch import AttentionPatch

from .checkpoints import TEXT_ONLY, tiny_checkpoint

STEPS = 3
_QUESTIONS = ("Say what stands on the left, what stands on the right, and what lies between. " * 2, "And this one?")
_IMAGE_SIZES = ((280, 168), (120, 200))  # several whole and partial windows of a Qwen2.5-VL vision encoder


def attention_patch(
    model: Any, kernels: Kernels, attention: str, vision_attention: str, strict: bool
) -> AttentionPatch:
    return AttentionPatch(model, kernels, attention, vision_attention, strict, family_of(model.config).adapters)


def load_unpatched(family: str, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any]:
    """The tiny model on transformers' eager attention, and its processor."""
    folder = tiny_checkpoint(family)
    auto = hf.AutoModelForCausalLM if family in TEXT_ONLY else hf.AutoModelForImageTextToText
    model = auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager").to(
        device
    )
    return model, (hf.AutoTokenizer if family in TEXT_ONLY else hf.AutoProcessor).from_pretrained(folder)


def prompts(family: str, processor: Any, rows: int) -> dict[str, Tensor]:
    """One prompt, or two of different lengths padded on the left. The first is several sliding windows long."""
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(0, 256, (h, w, 3), dtype=np.uint8)) for w, h in _IMAGE_SIZES[:rows]]
    questions = list(_QUESTIONS[:rows])
    options = dict(padding=True, padding_side="left", return_tensors="pt")
    if family in TEXT_ONLY:
        return dict(processor(questions, **options))
    if family == "paligemma2":
        inputs = dict(processor(text=[f"<image>{text}" for text in questions], images=images, **options))
        inputs.pop("labels", None)
        return inputs
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in questions]
    texts = [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    if family == "smolvlm":
        options["do_image_splitting"] = False
    inputs = dict(processor(text=texts, images=[[image] for image in images], **options))
    if family == "smolvlm":  # its processor stretches images to whole tiles, so the padding is marked here
        inputs["pixel_attention_mask"][-1, ..., 320:] = 0
    return inputs


@torch.inference_mode()
def forced_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """(STEPS, rows, vocabulary) in float32: transformers' `generate`, along tokens that are fixed beforehand."""
    inputs = {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }
    output = model.generate(
        **inputs,
        max_new_tokens=STEPS,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, tokens: [ord("a") + row + len(tokens) % 7],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits).float().cpu()


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


@contextmanager
def references_for_kernels(gpu: Any) -> Iterator[None]:
    """Make the selector take the CPU for this GPU, with reference implementations for its Triton kernels."""
    reference_of = {f"triton.{name}": name for name in ("attention", "decode_attention", "rope", "norm")}
    others = "triton.attention_int8", "gluon.rdna4", "gluon.fmha.attention", "gluon.fmha.vision"
    reference_of |= dict.fromkeys(others, "attention")
    unsupported = import_module("fovea_vlm.kernels.profiles.attention_tiles").unsupported

    def fp32_too(gpu: Any, dtype: torch.dtype, head_dim: int, int8: bool = False) -> str | None:
        reason: str | None = unsupported(gpu, torch.float16 if dtype == torch.float32 else dtype, head_dim, int8)
        return reason

    with ExitStack() as stack:
        for kernel, reference in reference_of.items():
            name = f"fovea_vlm.kernels.{kernel}"
            if name in sys.modules:
                stack.callback(sys.modules.__setitem__, name, sys.modules[name])
            else:
                stack.callback(sys.modules.pop, name)
            sys.modules[name] = import_module(f"fovea_vlm.kernels.reference.{reference}")
        for target, replacement in {
            "patches.attention.priority.unsupported": fp32_too,
            "patches.attention.selector.describe": lambda _: gpu,
            "kernels.dispatch.triton_problem": lambda _: None,
            "kernels.profiles.attention_tiles.unsupported": fp32_too,
        }.items():
            stack.enter_context(mock.patch(f"fovea_vlm.{target}", replacement))
        yield
