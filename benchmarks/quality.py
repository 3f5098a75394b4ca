"""What int8, fp8 and int4 cost in quality on trained weights, beside bitsandbytes. It needs no GPU."""

import argparse
import json
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from run import prepare
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
# Chapters of the Python reference, which every Python ships.
_TOPICS = "types", "compound", "import", "class", "booleans", "debugger", "formatstrings", "assignment"
_TOKENS_EACH = 256
_BITSANDBYTES: dict[str, dict[str, Any]] = {
    "bitsandbytes 8-bit": {"load_in_8bit": True},
    "bitsandbytes NF4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"},
}


class _QuickBf16(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32 and rounds once, as a GPU does. Most CPUs do that much faster."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if function in (aten.mm.default, aten.addmm.default) and args[0].dtype == torch.bfloat16:
            return function(*(tensor.float() for tensor in args)).bfloat16()
        return function(*args, **(kwargs or {}))


def passages(processor: Any, count: int) -> list[dict[str, Tensor]]:
    """A model that sees gets a photo before the first passage."""
    from fovea_vlm.engine.loading.weights import tokenizer_of

    tokenizer = tokenizer_of(processor)
    texts = [tokenizer(" ".join(topics[topic].split())[:4000]).input_ids[:_TOKENS_EACH] for topic in _TOPICS[:count]]
    inputs = [{"input_ids": torch.tensor([text])} for text in texts]
    if processor is not tokenizer:
        from skimage.data import chelsea

        seen = processor(text="<image>", images=[chelsea()], do_image_splitting=False, return_tensors="pt")
        ids = torch.cat([seen["input_ids"], inputs[0]["input_ids"]], dim=1)
        inputs[0] = {"input_ids": ids, "pixel_values": seen["pixel_values"]}
    return inputs


@torch.no_grad()
def predictions(model: Any, inputs: list[dict[str, Tensor]]) -> Tensor:
    with _QuickBf16():
        logits = [model(**passage, logits_to_keep=_TOKENS_EACH).logits[0] for passage in inputs]
    return torch.cat(logits).float().log_softmax(dim=-1)


def distance(reference: Tensor, other: Tensor) -> dict[str, float]:
    return {
        "kl": float(torch.nn.functional.kl_div(other, reference, reduction="batchmean", log_target=True)),
        "top1": float((reference.argmax(dim=-1) == other.argmax(dim=-1)).float().mean()),
    }


def language_size(model: Any, weights: int) -> dict[str, float]:
    """Of the language model with its head: the share of weights that are quantised, and the bits for each weight."""
    tensors: dict[int, Tensor] = {}
    for part in (model.get_decoder(), model.lm_head):
        tensors |= {tensor.data_ptr(): tensor for tensor in part.state_dict().values()}
    dense = sum(weight.numel() for weight in _language_parameters(model) if weight.is_floating_point())
    return {"quantised": 1 - dense / weights, "bits": 8 * sum(tensor.nbytes for tensor in tensors.values()) / weights}


def _language_parameters(model: Any) -> set[Tensor]:
    return {*model.get_decoder().parameters(), *model.lm_head.parameters()}


def measure(name: str, count: int = len(_TOPICS), only: str = "") -> dict[str, dict[str, float]]:
    from fovea_vlm.engine.hub.resolve import resolve
    from fovea_vlm.kernels.dispatch import Kernels
    from fovea_vlm.kernels.reference.linear import INPUT_GROUPS
    from fovea_vlm.patches.quantised.weights import QuantisedWeight
    from workbench.in_memory import quantise_model

    folder = resolve(name)
    sees = "VLM" in name
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    load = partial(loader.from_pretrained, folder, dtype=torch.bfloat16, use_kernels=False)
    inputs = passages(transformers.AutoProcessor.from_pretrained(folder), count)

    def ours(precision: str, rounds_inputs: bool = False) -> Any:
        model = load()
        quantise_model(model, precision, Kernels(torch.device("cpu")))
        # The head is left out: a step gives it one token for each answer.
        for module in model.get_decoder().layers.modules():
            if isinstance(module, QuantisedWeight) and module.format in INPUT_GROUPS:
                module.rounds_inputs = rounds_inputs
        return model

    def theirs(settings: dict[str, Any]) -> Any:
        # The vision encoder stays dense on both sides.
        config = transformers.BitsAndBytesConfig(
            **settings, llm_int8_skip_modules=["model.vision_model", "model.connector", "lm_head"]
        )
        return load(quantization_config=config, device_map="cpu")

    dense = load()
    weights = sum(weight.numel() for weight in _language_parameters(dense))
    reference = predictions(dense, inputs)
    candidates: dict[str, Callable[[], Any]] = {
        "fp32 (noise floor)": partial(load, dtype=torch.float32),
        **{precision: partial(ours, precision) for precision in ("int8", "fp8", "int4")},
        **{f"{precision}, 8-bit activations": partial(ours, precision, True) for precision in ("int8", "fp8", "int4")},
        **{label: partial(theirs, settings) for label, settings in _BITSANDBYTES.items()},
    }
    results = {}
    for label, build in candidates.items():
        if not re.search(only, label):
            continue
        model = build()
        results[label] = {**language_size(model, weights), **distance(reference, predictions(model, inputs))}
        print(name, label, json.dumps(results[label]), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="measure the formats whose names match")
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    arguments = parser.parse_args()
    prepare()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast at every call
    results = {name: measure(name, only=arguments.only) for name in MODELS}
    arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
