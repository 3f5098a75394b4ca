"""The releases that the loader offers before they are on disk. Saved workflows name them: never remove one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    hub_id: str
    gigabytes: float  # of the download, roughly


DEFAULT_MODEL = "Qwen/Qwen3-VL-4B-Instruct"

CATALOGUE = (
    Release("Qwen/Qwen3-VL-2B-Instruct", 4.3),
    Release("Qwen/Qwen3-VL-4B-Instruct", 8.9),
    Release("Qwen/Qwen3-VL-8B-Instruct", 18),
    Release("Qwen/Qwen3-VL-30B-A3B-Instruct", 62),
    Release("Qwen/Qwen3-VL-32B-Instruct", 67),
    Release("Qwen/Qwen3-VL-2B-Thinking", 4.3),
    Release("Qwen/Qwen3-VL-4B-Thinking", 8.9),
    Release("Qwen/Qwen3-VL-8B-Thinking", 18),
    Release("Qwen/Qwen3-VL-30B-A3B-Thinking", 62),
    Release("Qwen/Qwen3-VL-32B-Thinking", 67),
    Release("Qwen/Qwen3-VL-4B-Instruct-FP8", 6),
    Release("Qwen/Qwen3-VL-8B-Instruct-FP8", 11),
    Release("Qwen/Qwen3-VL-30B-A3B-Instruct-FP8", 32),
    Release("Qwen/Qwen3-VL-32B-Instruct-FP8", 36),
    Release("Qwen/Qwen3.5-0.8B", 1.7),
    Release("Qwen/Qwen3.5-2B", 4.5),
    Release("Qwen/Qwen3.5-4B", 9.3),
    Release("Qwen/Qwen3.5-9B", 19),
    Release("Qwen/Qwen3.5-27B", 56),
    Release("Qwen/Qwen3.5-35B-A3B", 72),
    Release("Qwen/Qwen3.6-27B", 56),
    Release("Qwen/Qwen3.6-35B-A3B", 72),
    Release("Qwen/Qwen3.8-27B", 56),
    Release("Qwen/Qwen2.5-VL-3B-Instruct", 7.5),
    Release("Qwen/Qwen2.5-VL-7B-Instruct", 17),
    Release("Qwen/Qwen2.5-VL-32B-Instruct", 68),
    Release("Qwen/Qwen2-VL-2B-Instruct", 4.4),
    Release("Qwen/Qwen2-VL-7B-Instruct", 17),
    Release("google/gemma-4-E2B-it", 10),
    Release("google/gemma-4-E4B-it", 16),
    Release("google/gemma-4-12B-it", 24),
    Release("google/gemma-4-26B-A4B-it", 52),
    Release("google/gemma-4-31B-it", 63),
    Release("google/gemma-3-4b-it", 8.6),
    Release("google/gemma-3-12b-it", 24),
    Release("google/gemma-3-27b-it", 55),
    Release("fancyfeast/llama-joycaption-beta-one-hf-llava", 17),
    Release("HuggingFaceTB/SmolVLM-256M-Instruct", 0.5),
    Release("HuggingFaceTB/SmolVLM-500M-Instruct", 1),
    Release("HuggingFaceTB/SmolVLM-Instruct", 4.5),
    Release("Qwen/Qwen3-0.6B", 1.5),
    Release("Qwen/Qwen3-4B-Instruct-2507", 8),
    Release("Qwen/Qwen3-8B", 16),
)
