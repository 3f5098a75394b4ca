"""Each family's processor, token ids and sampling defaults, to suit a config."""

from typing import Any

import transformers as hf

from .architectures import Config

_HALF = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)


def processor_for(config: Config, tokenizer: Any, template: str | None) -> Any:
    kind, vision = config["model_type"], config.get("vision_config")
    if vision is None:
        tokenizer.chat_template = template
        return tokenizer
    parts: dict[str, Any] = dict(tokenizer=tokenizer, chat_template=template)
    if kind.startswith("qwen2"):
        size = dict(shortest_edge=56 * 56, longest_edge=12845056)
        parts |= dict(image_processor=hf.Qwen2VLImageProcessor(size=size), video_processor=hf.Qwen2VLVideoProcessor())
        return (hf.Qwen2VLProcessor if kind == "qwen2_vl" else hf.Qwen2_5_VLProcessor)(**parts)
    if kind.startswith("qwen3"):
        # The releases enlarge an image to 256 x 256; a narrow vision encoder's does not, to keep tests quick.
        size = dict(shortest_edge=65536 if vision["num_heads"] == 16 else 4096, longest_edge=16777216)
        images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, **_HALF)
        videos = hf.Qwen3VLVideoProcessor(size=dict(shortest_edge=4096, longest_edge=25165824))
        return hf.Qwen3VLProcessor(image_processor=images, video_processor=videos, **parts)
    if kind.startswith("gemma4"):
        family, patch = "Gemma4Unified" if kind == "gemma4_unified" else "Gemma4", vision.get("patch_size", 16)
        tokens = 280 * 16**2 // patch**2
        return getattr(hf, f"{family}Processor")(
            feature_extractor=getattr(hf, f"{family}AudioFeatureExtractor")(),
            image_processor=getattr(hf, f"{family}ImageProcessor")(patch_size=patch, max_soft_tokens=tokens),
            video_processor=getattr(hf, f"{family}VideoProcessor")(patch_size=patch),
            **parts,
        )
    side = vision["image_size"]
    square, patches = dict(height=side, width=side), (side // vision["patch_size"]) ** 2
    if kind == "gemma3":
        tokens = config["mm_tokens_per_image"]
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=square, **_HALF), image_seq_length=tokens, **parts)
    if kind == "paligemma":
        return hf.PaliGemmaProcessor(hf.SiglipImageProcessor(size=square, image_seq_length=patches), **parts)
    tiles = hf.Idefics3ImageProcessor(size=dict(longest_edge=4 * side), max_image_size=dict(longest_edge=side))
    return hf.Idefics3Processor(tiles, image_seq_len=patches // config["scale_factor"] ** 2, **parts)


def media_token_ids(model_type: str, tokenizer: Any) -> dict[str, int]:
    if model_type.startswith("qwen"):
        names = dict(image_token_id="<|image_pad|>", video_token_id="<|video_pad|>")
        names |= dict(vision_start_token_id="<|vision_start|>", vision_end_token_id="<|vision_end|>")
    elif model_type.startswith("gemma4"):
        names = {f"{name}_token_id": getattr(tokenizer, f"{name}_token") for name in ("boi", "eoi", "boa", "eoa")}
        names |= {f"{name}_token_id": f"<|{name}|>" for name in ("image", "video", "audio")}
        names |= dict(eoa_token_index=tokenizer.eoa_token)
    elif model_type == "gemma3":
        names = {f"{name}_token_index": getattr(tokenizer, f"{name}_token") for name in ("boi", "eoi", "image")}
    else:
        names = {"image_token_index" if model_type == "paligemma" else "image_token_id": "<image>"}
    return {key: tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}


def generation_config_for(model_type: str, tokenizer: Any) -> Any:
    stops, sampling = [tokenizer.eos_token], {}
    if model_type.startswith("qwen"):
        stops.append("<|endoftext|>")
        sampling = dict(temperature=0.7, top_p=0.8, top_k=20)
        if model_type == "qwen2_5_vl":
            sampling = dict(temperature=0.1, top_p=0.001, top_k=1, repetition_penalty=1.05)
    elif model_type.startswith("gemma"):
        stops.append("<turn|>" if model_type.startswith("gemma4") else "<end_of_turn>")
        sampling = dict(top_p=0.95, top_k=64)
    ids = dict(eos_token_id=tokenizer.convert_tokens_to_ids(stops), pad_token_id=tokenizer.pad_token_id)
    ids |= dict(bos_token_id=tokenizer.bos_token_id)
    # A random model's greedy answer may loop, and has to run to its token limit all the same.
    return hf.GenerationConfig(do_sample=bool(sampling), stop_loops=False, **ids, **sampling)
