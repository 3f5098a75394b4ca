"""The drafters that read the model's own states. Their weights are random, so their logits are what is compared."""

import gc
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from fovea_vlm import Request, load
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.runtime import trail
from fovea_vlm.engine.runtime.draft_sampler import DraftSampler
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.drafting import Scripted, always_drafting, drafting_only, tokens_of
from workbench.gguf_files import quantised, tiny_ggufs
from workbench.parity import noise, uneven_requests
from workbench.text_encoders import encoder_tensors, save_encoder
from workbench.tiny_drafters import assistant_of, head_tensors, with_head

TEXT = Request("Hi", max_tokens=40, sampling="custom", temperature=1.5, seed=6, max_megapixels=0.05)
IMAGE = replace(TEXT, images=[noise(96, 64)])
LENGTHS = 3, 0, 7, *[0] * 10, 1, 3


def loaded(path, **options):
    gc.collect()
    return load(path, **{"precision": "fp32", "device": "cpu", **options})


def rounds_of(vlm, method, request):
    """For each round: the answer so far, a draft that is partly right, and the drafter's logits along it."""
    expected, rounds = tokens_of(Vlm(vlm.weights, speculation="off"), request)[0], []

    def scripted(_, answer, count, logits_after):
        draft = Scripted(expected, lambda place: place % 5 == 0).draft(answer, count)
        rounds.append((list(answer), draft, torch.cat([logits_after(each) for each in (answer[-1], *draft[:-1])])))
        return draft

    vlm.weights.resident.clear()  # and with it the prefix cache
    with patch.object(DraftSampler, "draft", scripted), drafting_only(method), always_drafting(*LENGTHS):
        tokens, report = tokens_of(vlm, request)
    assert tokens == expected and 0 < report["speculation"]["accepted"] < report["speculation"]["drafted"]
    assert report["speculation"]["method"] == method and len(rounds) > 3
    return expected, rounds


def whole_forward(vlm, request, answer, **options):
    """transformers' own, with no cache: what its language model was given, and what it gave."""
    inputs, seen = dict(vlm.prompter.build(request).inputs), []
    extra = torch.tensor([answer])
    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        tail = {"input_ids": extra, "attention_mask": torch.ones_like(extra)}.get(name, torch.zeros_like(extra))
        inputs[name] = torch.cat([inputs[name], tail], dim=1)
    text = vlm.weights.model.get_decoder()
    hook = text.register_forward_hook(lambda _, __, given, out: seen.extend([given, out]), with_kwargs=True)
    with hook, torch.no_grad():
        vlm.weights.model(**inputs, use_cache=False, **options)
    return seen


def apart(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_heads_logits_equal_its_formula_over_the_whole_sequence(family, tmp_path):
    vlm = loaded(with_head(tiny_checkpoint(family), tmp_path / "model"))
    model, stored = vlm.weights.model, head_tensors(load_file(tiny_checkpoint(family) / "model.safetensors"))
    text = model.get_decoder()
    expected, rounds = rounds_of(vlm, "multi_token_head", IMAGE)
    given, out = whole_forward(vlm, IMAGE, [*expected, *[0] * 8])
    positions, prompt = given["position_ids"][-3:], given["inputs_embeds"].shape[1] - len(expected) - 8

    def normed(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + stored[f"mtp.{name}.weight"].float())

    def head(following, states):
        """Its layer is a copy of the model's third."""
        parts = normed(following, "pre_fc_norm_embedding"), normed(states, "pre_fc_norm_hidden")
        x = torch.cat(parts, dim=2) @ stored["mtp.fc.weight"].float().T
        mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        turns = text.rotary_emb(x, positions[..., : x.shape[1]])
        return normed(text.layers[2](x, position_embeddings=turns, attention_mask=mask), "norm")[:, -1:]

    for answer, draft, logits in rounds:
        cached = prompt + len(answer) - 1
        following, states = given["inputs_embeds"][:, 1 : cached + 1], out.last_hidden_state[:, :cached]
        for token, own in zip(draft, logits, strict=True):
            state = head(following, states)
            assert apart(own, model.lm_head(state)[0, 0]) < 1e-3
            following = torch.cat([following, text.embed_tokens(torch.tensor([[token]]))], dim=1)
            states = torch.cat([states, state], dim=1)


@pytest.mark.parametrize(("family", "ordered"), [("gemma4_e2b", True), ("gemma4_26b", False), ("gemma4_12b", False)])
def test_the_assistants_logits_equal_those_from_transformers_own_states(family, ordered, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = assistant_of(family, tmp_path, ordered)
    vlm, assistant = loaded(tiny_checkpoint(family), draft_model=folder), AutoModelForCausalLM.from_pretrained(folder)
    text = vlm.weights.model.get_decoder()
    expected, rounds = rounds_of(vlm, "assistant", IMAGE)
    _, out = whole_forward(vlm, IMAGE, expected, return_shared_kv_states=True)
    for answer, draft, logits in rounds:
        cached = out.last_hidden_state.shape[1] - len(expected) + len(answer) - 1
        first = {"full_attention": 0, "sliding_attention": max(cached - text.config.sliding_window, 0)}
        shared = {kind: [each[:, :, first[kind] : cached] for each in out.shared_kv_states[kind]] for kind in first}
        state = out.last_hidden_state[:, cached - 1 : cached]
        for token, own in zip([answer[-1], *draft[:-1]], logits, strict=True):
            joined = torch.cat([text.embed_tokens(torch.tensor([[token]])), state], dim=2)
            step = assistant(inputs_embeds=joined, position_ids=torch.tensor([[cached]]), shared_kv_states=shared)
            state = step.last_hidden_state
            assert apart(own, step.logits[0, 0].detach()) < 1e-3


@pytest.mark.parametrize("method", ["multi_token_head", "assistant"])
def test_drafts_after_a_reused_prefix_a_batch_and_a_long_pause_change_no_text(method, tmp_path, monkeypatch):
    if method == "assistant":
        vlm = loaded(tiny_checkpoint("gemma4_e2b"), draft_model=assistant_of("gemma4_e2b", tmp_path))
    else:
        vlm = loaded(with_head(tiny_checkpoint("qwen3_5"), tmp_path / "model"))
    monkeypatch.setattr(trail, "_KEPT_TOKENS", 6)
    for requests in (uneven_requests(True), [replace(IMAGE, system_prompt="Be brief. " * 40)]):
        expected = list(Vlm(vlm.weights, speculation="off").run(requests, batch_size=3).in_order())
        with drafting_only(method), always_drafting(*LENGTHS):
            run = vlm.run(requests, batch_size=3)
            assert [(each.reasoning, each.text) for each in run.in_order()] == [(e.reasoning, e.text) for e in expected]
        assert run.report()["speculation"]["method"] == method
    assert run.report()["reused_tokens"]


def weights_of(head):
    found = {name: each.float() for name, each in head.model.named_parameters()}
    return {name: each for name, each in found.items() if "embed_tokens" not in name}


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.full)])
def test_the_head_is_read_from_a_gguf(family, tmp_path):
    files = tiny_ggufs([family])[family]
    original = loaded(with_head(files.folder, tmp_path / "model"))
    expected, found = weights_of(original.weights.head), weights_of(loaded(files.model).weights.head)
    assert expected.keys() == found.keys() and "fc.weight" in found
    assert all(torch.allclose(found[name], expected[name], atol=1e-6) for name in expected)
    packed, x = loaded(quantised(files.model, "Q8_0")), torch.randn(1, 5, len(found["fc.weight"]))
    rounds_of(packed, "multi_token_head", TEXT)
    exact, coarse = (each.weights.head.model.get_decoder()(inputs_embeds=x)[0] for each in (original, packed))
    assert packed.weights.head.precision == "int8" and apart(coarse, exact) < 0.2


def test_the_head_is_read_from_a_text_encoder(tmp_path):
    folder = with_head(tiny_checkpoint("qwen3_5"), tmp_path / "model")
    with patch.dict("fovea_vlm.engine.families.qwen3_5_files.QWEN3_5_FILES.depths", clear=True):
        found = weights_of(loaded(save_encoder(folder, tmp_path, encoder_tensors(folder))).weights.head)
    assert all(torch.equal(found[name], each) for name, each in weights_of(loaded(folder).weights.head).items())


def test_the_head_takes_memory_only_where_it_would_draft(tmp_path):
    folder = with_head(tiny_checkpoint("qwen3_5"), tmp_path / "model")
    for options in ({"speculation": "off"}, {"decoder": "stock"}):
        assert "head" not in vars(loaded(folder, **options).weights)
    assert loaded(folder, precision="int4").weights.head.precision == "int4"
    assert loaded(tiny_checkpoint("qwen3_5")).weights.head is None


def test_a_head_that_does_not_fit_beside_the_model_is_left_out_with_a_note(tmp_path):
    folder, cpu = with_head(tiny_checkpoint("qwen3_5"), tmp_path / "model"), torch.device("cpu")
    weights = load_weights(folder, name="tight", precision="fp32", device=cpu, capacity=plan(folder, "fp32", cpu).needs)
    notes = tokens_of(Vlm(weights), TEXT)[1]["notes"]
    assert weights.head is None and any("does not fit beside the model" in note for note in notes)


@pytest.mark.parametrize("lost", ["mtp.fc.weight", "mtp.layers.0.self_attn.o_proj.weight"])
def test_a_model_answers_without_its_damaged_head_and_says_so(lost, tmp_path):
    file = with_head(tiny_checkpoint("qwen3_5"), tmp_path / "model") / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items() if key != lost}, file, {"format": "pt"})
    tokens, report = tokens_of(loaded(file.parent), TEXT)
    assert len(tokens) == TEXT.max_tokens
    assert any("head was left out" in note and lost.split(".")[-2] in note for note in report["notes"])


def test_an_assistant_in_the_wrong_place_is_refused_with_its_cure(tmp_path):
    folder = assistant_of("gemma4_e2b", tmp_path)
    with pytest.raises(FoveaError, match="Choose it as draft_model"):
        loaded(folder)
    for other in ("gemma4_26b", "gemma3"):
        with pytest.raises(FoveaError, match="assistant of another model"):
            loaded(tiny_checkpoint(other), draft_model=folder)
