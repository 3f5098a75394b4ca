"""The random models that other tests and the benchmarks stand on."""

import tempfile

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fovea_vlm import Request, load
from fovea_vlm.engine.chat.prompt import Prompter
from workbench.checkpoints import FAMILIES, TEXT_ONLY, full_size, full_size_checkpoint, smollm_in_qwen, tiny_checkpoint
from workbench.checkpoints.architectures import RELEASES
from workbench.checkpoints.borrowed import SMOLLM
from workbench.checkpoints.shrink import shallower
from workbench.parity import noise

# Counted on the meta device from each release's own config.
PARAMETERS = {
    "Qwen3-VL-8B": 8_767_123_696,
    "Qwen3-VL-4B": 4_437_815_808,
    "Qwen3-VL-30B-A3B": 31_070_754_032,
    "Qwen2.5-VL-3B": 3_754_622_976,
    "Qwen3.5-4B": 4_539_265_536,
    "gemma-3-4b": 4_300_079_472,
    "gemma-4-E4B": 7_941_100_832,
    "gemma-4-26B-A4B": 25_805_933_872,
}


@pytest.mark.parametrize("release", PARAMETERS)
def test_a_full_size_model_has_the_parameters_of_its_release(release):
    state = torch.get_rng_state()
    model, _ = full_size(release, "meta")
    assert model.num_parameters() == PARAMETERS[release]
    assert torch.equal(state, torch.get_rng_state())


def test_a_megapixel_costs_qwen3_vl_1024_tokens_and_a_question_few():
    model, processor = full_size("Qwen3-VL-8B", "meta")
    request = Request("Describe this picture in detail.", [noise(1024, 1024)])
    assert 1024 < Prompter(processor, model.config, model.generation_config).build(request).tokens <= 1056


@pytest.mark.full
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in TEXT_ONLY])
def test_a_tiny_models_answer_varies_and_depends_on_the_image(family):
    vlm = load(tiny_checkpoint(family), precision="fp32", device="cpu", decoder="stock")
    tokens = {}
    requests = [Request("Describe it.", [noise(96, 64, seed)], max_tokens=12, sampling="greedy") for seed in (0, 1)]
    list(vlm.run(requests, watch=lambda index, answer: answer and tokens.update({index: answer.tokens})).in_order())
    assert tokens[0] != tokens[1]
    assert len({*tokens[0], *tokens[1]}) > 4


@pytest.mark.full
def test_a_saved_full_size_model_loads_and_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setitem(RELEASES, "Qwen3-VL-4B", shallower(RELEASES["Qwen3-VL-4B"], 1))
    vlm = load(full_size_checkpoint("Qwen3-VL-4B"), precision="bf16", device="cpu")
    (reply,) = vlm.generate([Request("Hi", [noise(64, 64)], max_tokens=3)])
    assert (reply.tokens, reply.finish_reason, bool(reply.text)) == (3, "length", True)


@pytest.mark.hub
@pytest.mark.full
def test_smollm_keeps_its_logits_inside_qwen():
    vlm = load(smollm_in_qwen(), precision="fp32", device="cpu")
    question = "What is the capital of France?"
    turns = [{"role": "user", "content": question}]
    inputs = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)(**inputs).logits[0, -1]
    torch.testing.assert_close(vlm.prompt_logits(Request(question))[: len(expected)], expected, rtol=0, atol=1e-3)
