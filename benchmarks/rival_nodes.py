"""Two nodes that the `rivals` group installs in ComfyUI."""

from typing import Any

import comfy.model_management as management


class Evict:
    """Clears the GPU, as a sampler that needs all of it does, before it passes the image on."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("IMAGE",), "run", "benchmark"

    @staticmethod
    def INPUT_TYPES() -> dict[str, Any]:
        return {"required": {"image": ("IMAGE",)}}

    def run(self, image: Any) -> tuple[Any]:
        if not management.loaded_models():
            raise RuntimeError("No model is loaded, so there is nothing to evict.")
        management.unload_all_models()
        if management.loaded_models():
            raise RuntimeError("A model stayed loaded.")
        return (image,)


class PromptTokens:
    """The length of Generate Text's prompt, its image included."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("INT",), "run", "benchmark"

    @staticmethod
    def INPUT_TYPES() -> dict[str, Any]:
        return {"required": {"clip": ("CLIP",), "image": ("IMAGE",), "prompt": ("STRING",)}}

    def run(self, clip: Any, image: Any, prompt: str) -> tuple[int]:
        tokens = clip.tokenize(prompt, image=image, min_length=1, thinking=True)
        return (clip.encode_from_tokens(tokens).shape[1],)


NODE_CLASS_MAPPINGS = {"BenchmarkEvict": Evict, "BenchmarkPromptTokens": PromptTokens}
