"""Lookup on a machine that cannot download SmolLM2-360M: its architecture, with random weights, repeats its answer.

Which drafts are right, and so all the work, depends only on the tokens. Run this file to record them again.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from drafts import MODEL, against_plain, plain_tokens
from run import prepare
from speculation_texts import TYPOS

RECORD = Path(__file__).with_name("typos_tokens.json")
_SIZES = {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560, "vocab_size": 49152}
_HEADS = {"num_attention_heads": 15, "num_key_value_heads": 5, "max_position_embeddings": 8192}
SMOLLM2_360M = {"model_type": "llama", "tie_word_embeddings": True, **_SIZES, **_HEADS}


def replayed_lookup(device: Any, config: dict[str, Any] = SMOLLM2_360M) -> dict[str, Any]:
    import torch

    from fovea_vlm import Request
    from fovea_vlm.engine.loading.weights import Weights
    from fovea_vlm.engine.vlm import Vlm
    from workbench.checkpoints.build import assemble
    from workbench.checkpoints.processors import processor_for
    from workbench.checkpoints.templates import chat_template
    from workbench.checkpoints.vocabulary import stand_in_tokenizer
    from workbench.drafting import saying

    tokenizer = stand_in_tokenizer("qwen2", config["vocab_size"] - 256)
    model, record = assemble(config, tokenizer, config["vocab_size"], device), json.loads(RECORD.read_bytes())
    processor = processor_for(config, tokenizer, chat_template("Qwen2.5-7B"))
    vlm = Vlm(Weights(model, processor, name="random SmolLM2-360M", precision="bf16", device=device))
    # Equal tokens stay equal, and all become plain words of the stand-in vocabulary.
    words = {token: 1000 + rank for rank, token in enumerate(sorted({*record["prompt"], *record["answer"]}))}
    prompt, answer = ([words[token] for token in record[part]] for part in ("prompt", "answer"))
    request = Request("Hi", sampling="greedy", max_tokens=len(answer))
    built = vlm.prompter.build(request, compact=True)

    def recorded_prompt(*_: Any, **__: Any) -> Any:
        return replace(built, inputs={"input_ids": torch.tensor([prompt])}, tokens=len(prompt), system_tokens=0)

    with patch.object(vlm.prompter, "build", recorded_prompt), saying(answer):
        if plain_tokens(vlm, request) != answer:
            raise SystemExit("The model did not repeat the recorded answer")
        return against_plain(vlm, request)


def main() -> None:
    prepare()
    from fovea_vlm import Request, load

    vlm, request = load(MODEL, precision="fp32"), Request(TYPOS, sampling="greedy", max_tokens=512)
    prompt = vlm.prompter.build(request).inputs["input_ids"][0].tolist()
    record = {"model": MODEL, "prompt": prompt, "answer": plain_tokens(vlm, request)}
    RECORD.write_text(json.dumps(record) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
