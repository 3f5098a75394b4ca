"""transformers, called as other node packs call it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from PIL import Image
from torch import Tensor

ImageSource = Image.Image | Path | str


@torch.inference_mode()
def transformers_generate(
    model: Any, processor: Any, prompt: str, images: Sequence[ImageSource], tokens: int, **options: Any
) -> dict[str, float]:
    """One `generate` call with the model's own sampling, reading and preprocessing included."""
    times: list[float] = []

    def clock(input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        torch.cuda.synchronize()  # `generate` waits here anyway, to see whether it is done
        times.append(perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    torch.cuda.synchronize()
    started = perf_counter()
    opened = [each if isinstance(each, Image.Image) else Image.open(each).convert("RGB") for each in images]
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
        for image in opened
    ]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    out = model.generate(**inputs, max_new_tokens=tokens, stopping_criteria=[clock], **options)
    if out.shape[1] != inputs["input_ids"].shape[1] + tokens:
        raise SystemExit("The rival's answer ended early")
    return {
        "seconds": perf_counter() - started,
        "first_token": times[0] - started,
        "tokens_per_second": (tokens - 1) / (times[tokens - 1] - times[0]),
        "prompt_tokens": inputs["input_ids"].shape[1],
    }


def with_cudnn(enabled: bool, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(enabled)
    try:
        return {**measure(), "cudnn": enabled}
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def at_its_best(measure: Callable[[int], dict[str, Any]], tokens: int, trial: int = 12) -> dict[str, Any]:
    """Decoding, warm, with cuDNN attention on or off: whichever a short trial finds faster."""

    def warm(enabled: bool, length: int) -> dict[str, Any]:
        with_cudnn(enabled, lambda: measure(length if enabled else 2))  # cuDNN plans anew for every length
        return with_cudnn(enabled, lambda: measure(length))

    best = max(warm(False, trial), warm(True, trial), key=lambda each: each["tokens_per_second"])
    return best if tokens == trial else warm(best["cudnn"], tokens)
