"""Image-text models that Fovea knows nothing about answer as transformers' own `generate` does."""

import pytest
import torch
import transformers

from fovea_vlm import Request, load
from workbench.checkpoints.vocabulary import stand_in_tokenizer
from workbench.parity import noise

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = {"image_size": 32, "patch_size": 8, **SMALL}


def square(side):
    return transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})


def llava(tokenizer):
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **SMALL},
        vision_config={"model_type": "clip_vision_model", **ENCODER},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, transformers.LlavaProcessor(square(32), tokenizer, 8, "default", num_additional_image_tokens=1)


def blip(tokenizer):
    text = {"vocab_size": len(tokenizer), "encoder_hidden_size": 64, "bos_token_id": 1, "sep_token_id": 2, **SMALL}
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    return transformers.BlipConfig(text_config=text, vision_config=ENCODER), transformers.BlipProcessor(
        images, tokenizer
    )


def florence2(tokenizer):
    """An encoder and a decoder."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    text = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.Florence2Config(
        text_config={"model_type": "bart", "vocab_size": len(tokenizer), "d_model": 64, "init_std": 0.5, **text},
        vision_config={
            "depths": [1] * 4,
            "embed_dim": [16] * 4,
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
            "projection_dim": 64,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    tokenizer._set_model_specific_special_tokens({"image_token": "<image>"})
    images = square(64)
    images.image_seq_length = 5
    return config, transformers.Florence2Processor(images, tokenizer)


@pytest.mark.parametrize("build", [llava, blip, florence2])
def test_it_answers_on_the_stock_decoder(tmp_path, build):
    config, processor = build(stand_in_tokenizer("idefics3", 1024))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    vlm, request = load(tmp_path, device="cpu"), Request("a photo of", [noise(64, 64)], max_tokens=5, sampling="greedy")
    answers = []
    run = vlm.run([request], watch=lambda _, answer: answers.append(answer))
    report = run.report(list(run.in_order()))
    expected = model.generate(**vlm.prompter.build(request).inputs, max_new_tokens=5, do_sample=False)
    assert answers[-1].tokens == expected[0, -5:].tolist()
    assert report["decoder"] == "stock" and f"does not know {build.__name__}" in report["notes"][0]
