"""Saves a few MB of the Q, K and V that SmolVLM-256M computes for a photo. A GPU test measures INT8 error on them."""

from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from skimage import data
from transformers import AutoModelForImageTextToText, AutoProcessor

from workbench.pack import WORK

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGET = WORK / "captured" / "smolvlm_qkv.safetensors"
KEPT = {
    0: "encoder.0",
    5: "encoder.5",
    11: "encoder.11",
    12: "text.0",
    20: "text.8",
    30: "text.18",
    41: "text.29",
}


def main() -> None:
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls: list[tuple[torch.Tensor, ...]] = []

    def record(*args: Any, **options: Any) -> torch.Tensor:
        calls.append(args[:3])
        return sdpa(*args, **options)

    with torch.inference_mode(), patch("torch.nn.functional.scaled_dot_product_attention", record):
        model(**processor(text=text, images=[data.astronaut()], return_tensors="pt"))
    tensors = {
        f"{layer}.{name}": (x[:, ::3] if layer.startswith("encoder") else x).bfloat16().contiguous()
        for index, layer in KEPT.items()
        for name, x in zip("qkv", calls[index], strict=True)
    }
    TARGET.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, TARGET)
    print(f"{TARGET}: {TARGET.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
