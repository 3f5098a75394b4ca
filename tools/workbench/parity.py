"""Holds the logits of a real run against one forward pass of transformers, forced through the same tokens."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fovea_vlm.engine.chat.answer import Answer
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """A blotchy image, which survives resizing and JPEG better than white noise."""
    blotches = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def logit_errors(
    vlm: Vlm, requests: Sequence[Request], batch_size: int = 0, reuse: bool = False
) -> tuple[list[Tensor], dict[str, Any]]:
    """For each request, the relative error of the logits behind each of its tokens; and the run's report."""
    requests = [replace(request, sampling="custom", seed=index) for index, request in enumerate(requests)]
    ours: dict[int, list[Tensor]] = defaultdict(list)
    tokens: dict[int, list[int]] = {}

    def inspect(index: int, logits: Tensor) -> None:
        ours[index].append(logits.float().clone())

    def watch(index: int, answer: Answer | None) -> None:
        if answer:
            tokens[index] = answer.tokens

    run = vlm.run(requests, batch_size=batch_size, watch=watch, reuse_features=reuse, inspect=inspect)
    report = run.report(list(run.in_order()))
    errors = []
    for index, request in enumerate(requests):
        expected = reference_logits(vlm, request, tokens[index])
        errors.append((torch.stack(ours[index]) - expected).norm(dim=1) / expected.norm(dim=1))
    return errors, report


@torch.inference_mode()
def reference_logits(vlm: Vlm, request: Request, tokens: Sequence[int]) -> Tensor:
    """The unpatched model's logits for each of these tokens."""
    inputs = dict(vlm.prompter.build(request).inputs)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]], dtype=torch.long)], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        causal = int(vlm.weights.model.config.model_type == "paligemma")  # its prefix has type 0 and looks both ways
        inputs[key] = functional.pad(inputs[key], (0, len(tokens) - 1), value=causal)
    on_gpu = vlm.weights.device.type == "cuda"
    on_device = {key: value.to(vlm.weights.device) for key, value in inputs.items()}
    # torch 2.11's memory-efficient kernel misreads the last query's mask, given one KV head and 32n + 1 tokens.
    with sdpa_kernel(SDPBackend.MATH) if vlm.weights.dtype == torch.float32 and on_gpu else nullcontext():
        logits: Tensor = vlm.weights.model(**on_device, logits_to_keep=len(tokens)).logits
    return logits[0].float()


def uneven_requests(sees: bool, tokens: int = 36) -> list[Request]:
    """Five requests for three rows: different images, prompts and lengths, so that rows are padded and refilled."""
    images = [[noise(96, 64, 1)], [], [noise(64, 128, 2), noise(64, 64, 3)], [noise(160, 96, 4)], []]
    prompts = [
        "Describe it.",
        "Hi",
        "Compare the two of them, and say why.",
        "What colour is it?",
        "Count to ten. " * 6,
    ]
    return [
        Request(prompt, shown if sees else [], max_tokens=limit, max_megapixels=0.05)
        for prompt, shown, limit in zip(
            prompts, images, (tokens, 3, tokens // 3, tokens // 2, 1 + tokens // 4), strict=True
        )
    ]
