"""Every family's logits equal transformers', through the real loader and the real scheduler."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.request import Audio, Clip
from workbench import checkpoints
from workbench.checkpoints import FAMILIES, TEXT_ONLY, tiny_checkpoint
from workbench.one_step import errors_after_a_reused_prefix, errors_in_chunks_and_mixed_steps, errors_of_like_prompts
from workbench.parity import logit_errors, noise, uneven_requests
from workbench.replay import imitated_graphs

FAST = [family for family in FAMILIES if family != "paligemma2"]
RELEASES = [
    *("Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct", "Qwen3-VL-8B-Instruct", "Qwen3-VL-30B-A3B-Instruct"),
    *("Qwen3.5-4B", "gemma-3-4b-it", "gemma-4-E2B-it", "gemma-4-E4B-it", "gemma-4-12B", "gemma-4-26B-A4B-it"),
    "gemma-4-31B-it",
]


def sampled(*usual):
    return [pytest.param(family, marks=() if family in usual else pytest.mark.full) for family in FAST]


def on_cpu(folder, **choices):
    return load(folder, device="cpu", **{"precision": "fp32", **choices})


def assert_matches_transformers(vlm, requests, decoder="fast", bound=2e-4):
    if vlm.weights.model.config.model_type == "paligemma":
        vlm.weights.model.set_attn_implementation("eager")  # on transformers 5.17, transformers' SDPA drops the softcap
    errors, report = logit_errors(vlm, requests, batch_size=3)
    assert report["decoder"] == decoder, report["notes"]
    assert [len(row) for row in errors] == [request.max_tokens for request in requests]
    assert torch.cat(errors).max() < bound
    return report


@pytest.mark.parametrize("family", FAST)
def test_chunks_mixed_steps_and_refilled_rows_past_twice_the_window(family):
    errors, report = errors_in_chunks_and_mixed_steps(on_cpu(tiny_checkpoint(family)), family not in TEXT_ONLY)
    assert errors.max() < 2e-4 and (report["decoder"], report["batch_size"]) == ("fast", 3)


@pytest.mark.parametrize("family", sampled("qwen3_vl", "qwen3_5", "gemma3", "gemma4_e4b"))
def test_prompts_of_one_length(family):
    assert errors_of_like_prompts(on_cpu(tiny_checkpoint(family)), family not in TEXT_ONLY).max() < 2e-4


@pytest.mark.parametrize("family", sampled("qwen3_vl", "qwen3_5", "gemma3", "gemma4_e4b"))
def test_a_reused_prefix(family):
    assert errors_after_a_reused_prefix(on_cpu(tiny_checkpoint(family)), family not in TEXT_ONLY).max() < 2e-4


def test_only_a_prompts_last_chunk_passes_the_layers_that_have_no_cache(monkeypatch):
    monkeypatch.setattr("fovea_vlm.engine.runtime.sequence.MOST_CHUNK_TOKENS", 32)
    vlm = on_cpu(tiny_checkpoint("gemma4_e4b"))
    report = assert_matches_transformers(vlm, [Request("a cat, " * 30, max_tokens=2)])
    config, chunks = vlm.weights.model.config.text_config, -(-report["replies"][0]["prompt_tokens"] // 32)
    skipped = chunks * config.num_hidden_layers - sum(report["attention"]["prefill"].values())
    assert skipped == (chunks - 1) * config.num_kv_shared_layers > 0


@pytest.mark.parametrize("family", sampled("qwen3_vl", "qwen3_5", "gemma4_e2b"))
def test_replayed_graphs(family):
    vlm = on_cpu(tiny_checkpoint(family))
    vlm.weights.resident.clear()
    with imitated_graphs() as states:
        errors, report = errors_in_chunks_and_mixed_steps(vlm, family not in TEXT_ONLY, tokens=12)
    vlm.weights.resident.clear()
    assert errors.max() < 2e-4
    if family.endswith(("_moe", "_26b")):  # on the CPU the host sorts tokens by expert, which no replay repeats
        assert not report["graph"] and any("ran uncaptured" in note for note in report["notes"])
    else:
        assert report["graph"] and any(states[-1].prompt_graphs.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_decoder(family):
    requests = [replace(uneven_requests(family not in TEXT_ONLY)[0], max_tokens=4)]
    assert_matches_transformers(on_cpu(tiny_checkpoint(family), decoder="stock"), requests, "stock")


def test_an_unknown_family_takes_the_stock_path_and_says_so():
    requests = [Request("caption", [noise(64, 64)], max_tokens=4)]
    report = assert_matches_transformers(on_cpu(tiny_checkpoint("paligemma2")), requests, "stock")
    assert any("does not know paligemma" in note for note in report["notes"])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma4_26b"])
def test_a_clip_beside_images_in_one_batch(family):
    clip = Clip([noise(64, 64, seed) for seed in range(4)], [0, 100, 200, 300])  # its times outrun its length
    ask = Request("What happens?", max_tokens=5, max_megapixels=0.05)
    requests = [
        replace(ask, video=clip),
        replace(ask, images=[noise(96, 64)]),
        replace(ask, video=clip, images=[noise(64, 64)]),
    ]
    assert_matches_transformers(on_cpu(tiny_checkpoint(family)), requests)


def test_audio():
    audio = Audio(np.random.default_rng(0).normal(0, 0.1, (1, 8000)).astype(np.float32), 16000)
    requests = [Request("What is said?", audio=audio, max_tokens=4), Request("Hello", max_tokens=4)]
    assert_matches_transformers(on_cpu(tiny_checkpoint("gemma4_e2b")), requests)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe", "gemma4_e4b"])
def test_quantised_weights(family, precision):
    vlm = on_cpu(tiny_checkpoint(family), precision=precision)
    assert_matches_transformers(
        vlm, uneven_requests(True, tokens=6), bound=2e-4 if vlm.weights.dtype == torch.float32 else 0.2
    )


@pytest.mark.parametrize(
    "release",
    [name if "8B" in name or "E4B" in name else pytest.param(name, marks=pytest.mark.full) for name in RELEASES],
)
def test_real_configs_and_chat_templates(release):
    folder = checkpoints.real_config_checkpoint(release)
    if folder is None:
        pytest.skip("the makers' configs are not beside this checkout")
    assert_matches_transformers(on_cpu(folder), uneven_requests(True))
