"""Measurements that need a process of their own. Each ends by printing one line of JSON."""

import json
import sys
from functools import partial
from typing import Any

from run import prepare


def warm() -> dict[str, Any]:
    from caption_group import first_caption
    from subject import build

    return first_caption(build())


def compiled(cudnn: str) -> dict[str, Any]:
    """Compiles, says so, and waits for a line before timing, so that two can compile side by side."""
    from rivals import transformers_generate, with_cudnn
    from subject import CAPTION, GPU, MAIN_MODEL

    from workbench.checkpoints import full_size

    # Given a static cache, `generate` compiles its step with CUDA graphs by itself.
    rival = partial(
        transformers_generate, *full_size(MAIN_MODEL, GPU), CAPTION.prompt, CAPTION.images, CAPTION.max_tokens
    )
    measure = partial(with_cudnn, cudnn == "on", partial(rival, cache_implementation="static"))
    compiling = measure()["seconds"]
    print("compiled", flush=True)
    sys.stdin.readline()
    return {**max(measure(), measure(), key=lambda each: each["tokens_per_second"]), "first_call_seconds": compiling}


if __name__ == "__main__":
    prepare()
    print(json.dumps(warm() if sys.argv[1] == "warm" else compiled(sys.argv[2])))
