from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import generation

from fovea_vlm import Request
from fovea_vlm.engine.chat.sampling import sampling_for
from fovea_vlm.engine.decoder.sampler import Sampler, Sampling
from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.reference.sample import _ranked

LOGITS = torch.randn(1, 200, generator=torch.Generator().manual_seed(0)) * 2


def first_token(sampling, logits=LOGITS, position=0, allowed=None, prompt=None):
    sampler = Sampler(Kernels(torch.device("cpu")), 1, logits.shape[1])
    sampler.configure(0, sampling, prompt)
    sampler.draw(logits, {0: (position, allowed)})
    return sampler.fetch()[0]


@pytest.mark.parametrize("sampling", [Sampling(0.7, 20, 0.8), Sampling(1.3, 0, 0.9, 0.1, 1.5), Sampling(1, 5)])
def test_tokens_follow_transformers_distribution(sampling):
    prompt = LOGITS.topk(4).indices
    warp = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
            generation.TemperatureLogitsWarper(float(sampling.temperature)),
            generation.TopKLogitsWarper(sampling.top_k or 200),
            generation.TopPLogitsWarper(sampling.top_p),
            generation.MinPLogitsWarper(sampling.min_p),
        ]
    )
    expected = warp(prompt, LOGITS.clone()).softmax(-1)[0]
    drawn = Counter(first_token(sampling, position=position, prompt=prompt[0]) for position in range(2000))
    assert set(drawn) == set(expected.nonzero().flatten().tolist())
    assert sum(abs(drawn[token] / 2000 - chance) for token, chance in enumerate(expected.tolist())) < 0.12


def test_greedy_takes_the_lower_of_equal_tokens():
    assert first_token(Sampling(), torch.tensor([[-3.0, -1, -2, -1]])) == 1


def test_only_allowed_tokens_are_drawn():
    allowed = np.zeros(7, np.int32)
    allowed[0], allowed[3] = -(2**31), 1
    assert {first_token(Sampling(9, 50), position=turn, allowed=allowed) for turn in range(60)} == {31, 96}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(bad):
    assert first_token(Sampling(), LOGITS.index_fill(1, torch.tensor([7]), bad)) is None


def chosen(request, maker, model_type="qwen3_vl", thinks=False, journal=None):
    model = SimpleNamespace(generation_config=maker, config=SimpleNamespace(model_type=model_type))
    return sampling_for(request, thinks, model, journal or Journal())


def test_qwen3_5_without_settings_follows_its_guide_and_says_so():
    journal = Journal()
    assert chosen(Request(seed=2), generation.GenerationConfig(), "qwen3_5", True, journal) == Sampling(
        0.6, 20, 0.95, seed=2
    )
    assert "Qwen's guide" in journal.notes[0]


@pytest.mark.parametrize(
    ("model_type", "temperature", "thinks", "expected"),
    [
        ("qwen3", 0.6, False, Sampling(0.7, 20, 0.8)),
        ("qwen3_5_moe", 1.0, False, Sampling(0.7, 20, 0.8, presence_penalty=1.5)),
        ("qwen3_5_moe", 1.0, True, Sampling(1.0, 20, 0.95)),
        ("qwen3", 0.4, False, Sampling(0.4, 20, 0.95)),  # a fine-tune's own
        ("gemma4", 1.0, False, Sampling(1.0, 20, 0.95)),
    ],
)
def test_qwens_thinking_settings_are_not_used_without_thinking(model_type, temperature, thinks, expected):
    journal = Journal()
    maker = generation.GenerationConfig(do_sample=True, temperature=temperature, top_k=20, top_p=0.95)
    assert chosen(Request(), maker, model_type, thinks, journal) == expected
    assert bool(journal.notes) == (expected.top_p == 0.8)


@pytest.mark.parametrize(
    ("model_type", "own", "penalty"),
    [("qwen3_vl", {}, 1.5), ("qwen3_vl", {"presence_penalty": 0}, 0), ("qwen3", {}, 0), ("qwen2_vl", {}, 0)],
)
def test_qwen3_vls_own_settings_come_with_its_guides_presence_penalty(model_type, own, penalty):
    maker = generation.GenerationConfig(do_sample=True, temperature=0.7, top_k=20, top_p=0.8, **own)
    assert chosen(Request(), maker, model_type) == Sampling(0.7, 20, 0.8, presence_penalty=penalty)


def test_the_three_choices():
    maker = SimpleNamespace(do_sample=True, temperature=0.6, top_k=None, top_p=0.95, repetition_penalty=1.05)
    assert chosen(Request(seed=4), maker) == Sampling(0.6, 50, 0.95, 0, 1.05, 4)
    assert chosen(Request(sampling="greedy"), maker) == Sampling()
    assert chosen(Request(sampling="custom", top_k=0), maker) == Sampling(0.7, 0, 0.9)
    assert chosen(Request(sampling="custom", temperature=0), maker) == Sampling()
    maker.do_sample = None
    assert chosen(Request(), maker) == Sampling(repetition_penalty=1.05)


def test_the_presence_penalty_is_taken_once_from_tokens_of_the_answer_alone():
    sampler, logits = Sampler(Kernels(torch.device("cpu")), 2, 4), torch.tensor([[5.0, 4.5, 4.2, 0]] * 2)

    def drawn(row, count):
        tokens = []
        for position in range(count):
            sampler.draw(logits, {row: (position, None)})
            tokens.append(sampler.fetch()[row])
        return tokens

    for _ in range(2):  # the row forgets its last answer
        sampler.configure(1, Sampling(repetition_penalty=1.01, presence_penalty=1), torch.tensor([0]))
        assert drawn(1, 2) == [0, 1]
    sampler.move(1, 0)
    assert drawn(0, 3) == [2, 0, 0]


def test_a_row_follows_its_masks_as_they_change_and_come_back():
    sampler, masks = Sampler(Kernels(torch.device("cpu")), 3, 4), [np.array([bit], np.int32) for bit in (2, 4)]
    for turns in ([0, 1, None], [0, 0, 1], [None, 0, 1], [0, 1, 1]):
        rows = {row: (0, None if turn is None else masks[turn]) for row, turn in enumerate(turns)}
        sampler.draw(torch.zeros(3, 4), rows)
        assert sampler.fetch() == [0 if turn is None else turn + 1 for turn in turns]


def test_a_presence_penalty_holds_under_every_choice_and_replaces_the_makers():
    maker = generation.GenerationConfig(do_sample=True, presence_penalty=0.5)
    for choice in ("model", "greedy", "custom"):
        assert chosen(Request(sampling=choice, presence_penalty=2), maker).presence_penalty == 2
        assert chosen(Request(sampling=choice), maker).presence_penalty == (0.5 if choice == "model" else 0)


def test_the_reference_ranks_as_a_stable_sort_and_never_takes_the_top_of_int64(monkeypatch):
    topk = torch.Tensor.topk  # on Apple's GPUs it gives token 0 for int64
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k: topk(x if x.is_floating_point() else 0 * x, k))
    scores = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0)).mul(4).round()
    scores[0, 10:] = -torch.inf
    expected = scores.sort(dim=1, descending=True, stable=True).indices[:, :128]
    assert torch.equal(_ranked(scores, torch.arange(3000), 128), expected)
