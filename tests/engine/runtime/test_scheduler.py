"""The scheduler: same answers as one at a time, whatever goes wrong around them."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice

import pytest
import torch
from PIL import Image, ImageSequence
from transformers import GenerationConfig

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.attention import Attention
from fovea_vlm.engine.decoder.sampler import Sampler
from fovea_vlm.engine.decoder.state import DecodeState
from fovea_vlm.engine.runtime import features, runner, sizing
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise, uneven_requests

ASK = Request("Describe it.", [noise(96, 64)], max_tokens=6, sampling="greedy")


@pytest.fixture
def vlm():
    gc.collect()  # or a test would share the weights, and the feature cache, of the one before
    return load(tiny_checkpoint("qwen3_vl"), precision="fp32", device="cpu")


def answered(vlm, requests, **options):
    run = vlm.run(requests, **options)
    replies = list(run.in_order())
    return [reply.reasoning + reply.text for reply in replies], run.report(replies)


@pytest.mark.parametrize("sampling", ["greedy", "custom"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4_e2b", "smolvlm"])
def test_a_batch_equals_one_at_a_time_and_the_stock_decoder(family, sampling):
    vlm = load(tiny_checkpoint(family), precision="fp32", device="cpu")
    requests = [replace(each, sampling=sampling, seed=7, repetition_penalty=1.2) for each in uneven_requests(True, 12)]
    together, _ = answered(vlm, requests, batch_size=3)
    assert len(set(together)) == len(requests)
    assert (
        together == answered(vlm, requests, batch_size=1)[0] == answered(Vlm(vlm.weights, decoder="stock"), requests)[0]
    )


@pytest.mark.full
@pytest.mark.hub
def test_smolvlm_gives_the_same_captions_in_a_batch():
    from PIL import Image
    from skimage import data

    vlm = load("HuggingFaceTB/SmolVLM-256M-Instruct", precision="fp32", device="cpu")
    ask = Request(max_tokens=8, sampling="greedy", max_megapixels=0.25)
    requests = [
        replace(ask, prompt="What animal is this?", images=[Image.fromarray(data.chelsea())]),
        replace(ask, prompt="In a few words, what stands on the saucer?", images=[Image.fromarray(data.coffee())]),
    ]
    together, report = answered(vlm, requests)
    assert (report["decoder"], report["batch_size"]) == ("fast", 2)
    assert "cat" in together[0].lower()
    assert together == answered(vlm, requests, batch_size=1)[0]


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_seeds_decide_and_the_global_generator_is_left_alone(vlm, decoder):
    before = torch.get_rng_state()
    requests = [replace(ASK, sampling="custom", temperature=1.5, seed=seed) for seed in (1, 2, 1)]
    first, second, again = answered(Vlm(vlm.weights, decoder=decoder), requests)[0]
    assert first == again != second
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("thinking", ["auto", "off"])
def test_tokens_that_the_maker_suppresses_are_never_drawn(tmp_path, thinking):
    def drawn(folder, decoder):
        answers, vlm = {}, load(folder, precision="fp32", device="cpu", decoder=decoder)
        list(vlm.run([replace(ASK, thinking=thinking)], watch=answers.__setitem__))
        return answers[0].tokens

    favourites = drawn(tiny_checkpoint("gemma4_12b"), "auto")
    folder = shutil.copytree(tiny_checkpoint("gemma4_12b"), tmp_path / "model")
    GenerationConfig.from_pretrained(folder, suppress_tokens=favourites).save_pretrained(folder)
    tokens = drawn(folder, "auto")
    assert tokens == drawn(folder, "stock") and len(tokens) == 6 and not set(tokens) & set(favourites)


def test_a_finished_row_is_refilled_at_once(vlm):
    requests = [replace(ASK, max_tokens=limit) for limit in (20, 2, 2, 2)]
    assert [index for index, _ in vlm.run(requests, batch_size=2)] == [1, 2, 3, 0]


def test_the_next_token_is_launched_before_this_one_is_read(vlm, monkeypatch):
    answered(vlm, [ASK])
    order = []
    for owner, name in ((Sampler, "draw"), (DecodeState, "advance"), (Sampler, "fetch")):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, call=call: order.append(call.__name__) or call(*given))
    answered(vlm, [replace(ASK, max_tokens=3)])
    assert order == ["advance", *["draw", "advance", "fetch"] * 2, "draw", "fetch"]


def test_a_longer_request_gets_a_larger_cache(vlm):
    requests = [ASK, replace(ASK, prompt="many words " * 200), ASK]
    texts, report = answered(vlm, requests)
    assert report["replies"][1]["prompt_tokens"] > 256
    assert texts == answered(Vlm(vlm.weights, decoder="stock"), requests)[0]


def test_requests_stream_in_and_are_let_go(vlm):
    alive = weakref.WeakSet()

    def endless():
        for number in count():
            request = Request(f"Number {number}", max_tokens=2)
            alive.add(request)
            yield request

    assert max(len(alive) for _ in islice(vlm.generate(endless()), 120)) < 40


def test_threads_that_share_a_model_get_their_own_answers(vlm):
    requests = [replace(ASK, images=[noise(256, 256, seed)]) for seed in range(12)]
    expected, _ = answered(vlm, requests, reuse_features=False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: next(vlm.generate(request)).text, requests)) == expected


def test_a_generator_may_move_on_from_an_image_that_it_gave(vlm, tmp_path):
    frames = [noise(96, 64, seed) for seed in range(3)]
    frames[0].save(tmp_path / "pages.tif", save_all=True, append_images=frames[1:])

    def pages():
        with Image.open(tmp_path / "pages.tif") as file:
            yield from (replace(ASK, images=[page]) for page in ImageSequence.Iterator(file))

    expected, _ = answered(vlm, [replace(ASK, images=[frame]) for frame in frames])
    assert [reply.text for reply in vlm.generate(pages())] == expected and len(set(expected)) == 3


@pytest.mark.parametrize(("decoder", "named"), [("auto", "fast"), ("stock", "stock")])
def test_the_report_names_a_decoder_only_if_one_ran(vlm, decoder, named):
    def ran(*requests):
        list(run := Vlm(vlm.weights, decoder=decoder).run(requests))
        return run.report()["decoder"], run.report()["batch_size"]

    assert ran() == ran(replace(ASK, images=["absent.png"])) == (None, 0)
    assert ran(ASK) == (named, 1)


def test_a_bad_request_fails_alone(vlm, tmp_path):
    outcomes = dict(vlm.run([Request(), ASK, replace(ASK, images=[tmp_path / "gone.png"]), ASK]))
    assert [isinstance(outcomes[index], FoveaError) for index in range(4)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("owner", "name", "turn"), [(runner, "encode", 1), (DecodeState, "advance", 4), (DecodeState, "warm_up", 1)]
)
def test_out_of_memory_halves_the_batch_and_loses_nothing(vlm, monkeypatch, owner, name, turn):
    requests = [replace(each, sampling="custom") for each in uneven_requests(True, 12)]
    expected, _ = answered(vlm, requests)
    original, turns = getattr(owner, name), count(1)

    def failing(*arguments):
        if next(turns) == turn:
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)
    texts, report = answered(vlm, requests, batch_size=4, reuse_features=False)
    assert texts == expected
    assert "Memory ran out at batch 4, so the run went on at 2." in report["notes"]


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_out_of_memory_on_one_request_names_the_cure(vlm, decoder):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    vlm = Vlm(vlm.weights, decoder=decoder)
    with (
        vlm.weights.model.model.visual.register_forward_hook(exhausted),
        pytest.raises(FoveaError, match="max_megapixels"),
    ):
        answered(vlm, [ASK, ASK])
    assert answered(vlm, [ASK])[1]["replies"][0]["tokens"] == 6


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("HIP error: out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes"),
        MemoryError(),
    ],
)
def test_one_request_that_never_fits_fails_alone_and_the_batch_recovers(vlm, monkeypatch, error):
    encode, advance, rows = runner.encode, DecodeState.advance, []

    def failing(model, group, device):
        if any(item.content.seen == (160, 160) for item in group):
            raise type(error)(*error.args)  # the parameter's own traceback would keep the model alive
        return encode(model, group, device)

    monkeypatch.setattr(runner, "encode", failing)
    monkeypatch.setattr(DecodeState, "advance", lambda state, *given: rows.append(state.rows) or advance(state, *given))
    outcomes = dict(vlm.run([replace(ASK, images=[noise(160, 160)]), *[ASK] * 4], batch_size=4))
    assert [isinstance(outcomes[index], FoveaError) for index in range(5)] == [True, False, False, False, False]
    assert set(rows) == {4}


def test_a_cache_that_fits_no_row_fails_its_request_at_the_first_try(vlm, monkeypatch):
    warm_up = DecodeState.warm_up

    def failing(state):
        if state.capacity > 1024:
            raise torch.OutOfMemoryError
        warm_up(state)

    monkeypatch.setattr(DecodeState, "warm_up", failing)
    monkeypatch.setattr(runner.Runner, "rows_that_fit", lambda _, rows, capacity, step: 1 if capacity > 1024 else rows)
    run = vlm.run([replace(ASK, max_tokens=2000), *[ASK] * 4])
    assert [isinstance(outcome, FoveaError) for _, outcome in run] == [True, False, False, False, False]
    assert (run.report()["batch_size"], run.report()["notes"]) == (4, [])


def test_an_unexpected_error_in_one_request_fails_it_alone(vlm, monkeypatch):
    build = vlm.prompter.build
    monkeypatch.setattr(vlm.prompter, "build", lambda request, **how: build([request][request.seed], **how))
    outcomes = dict(vlm.run([ASK, replace(ASK, seed=1), ASK]))
    assert "IndexError" in str(outcomes[1]) and outcomes[0].text == outcomes[2].text


@pytest.mark.parametrize(("patience", "rows"), [(0, [4, 4, 2, 2, 2, 2, 1, 1, 1]), (2, [4, 4, 4, 4, 2, 2, 2, 2, 1])])
def test_a_draining_batch_moves_to_a_smaller_step(vlm, monkeypatch, patience, rows):
    monkeypatch.setattr("fovea_vlm.engine.decoder.state._PATIENT_STEPS", patience)
    requests = [
        replace(ASK, max_tokens=limit, sampling="custom", seed=limit, repetition_penalty=1.5) for limit in (2, 2, 6, 10)
    ]
    expected, answer, sizes = answered(vlm, requests, batch_size=1)[0], DecodeState._answer, []
    monkeypatch.setattr(DecodeState, "_answer", lambda state, rows: sizes.append(rows) or answer(state, rows))
    assert answered(vlm, requests)[0] == answered(vlm, requests)[0] == expected
    assert sizes == 2 * rows  # the second run has the first one's state


@pytest.mark.parametrize(("longest", "moves"), [(10, 0), (24, 1)])
def test_an_answer_that_ends_before_a_smaller_step_would_come_stays_in_its_row(vlm, monkeypatch, longest, moves):
    move, moved = DecodeState.move, []
    monkeypatch.setattr(DecodeState, "move", lambda *given: moved.append(given[1:]) or move(*given))
    answered(vlm, [replace(ASK, max_tokens=limit, sampling="custom", seed=limit) for limit in (2, longest)])
    assert moved == [(1, 0)] * moves


@pytest.mark.parametrize("has_room", [False, True])
def test_a_large_batch_takes_larger_steps_only_with_room_to_spare(vlm, monkeypatch, has_room):
    requests = [replace(ASK, prompt=f"{number} cats. " * 4, max_tokens=3) for number in range(16)]
    expected, advance, chunks = answered(vlm, requests)[0], DecodeState.advance, []
    monkeypatch.setattr(DecodeState, "advance", lambda *given: chunks.append(len(given[3])) or advance(*given))
    monkeypatch.setattr(sizing, "MOST_CPU_ROWS", 16)
    monkeypatch.setattr("fovea_vlm.engine.runtime.scheduler.STEP_TOKENS", 8)
    spare = sizing.step_bytes(vlm.weights, 2048)
    monkeypatch.setattr(sizing, "rows_for", lambda _, rows, each, step: rows - (step > spare and not has_room))
    texts, report = answered(vlm, requests)
    assert (texts, report["batch_size"], max(chunks)) == (expected, 16, 16 if has_room else 1)


@pytest.mark.parametrize("decoder", ["auto", "stock"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_cancel_leaves_the_next_run_right(vlm, decoder, tokens):
    vlm = Vlm(vlm.weights, decoder=decoder)
    expected, seen = answered(vlm, [ASK])[0], []

    def cancel(index, answer):
        seen.append(len(answer.tokens) if answer else 0)
        if seen[-1] == tokens:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        answered(vlm, [ASK], watch=cancel)
    assert max(seen) == tokens
    assert not any("forward" in vars(module) for module in vlm.weights.model.modules())
    assert answered(vlm, [ASK])[0] == expected


@pytest.mark.parametrize(
    ("owner", "name"),
    [(runner, "encode"), (Attention, "_mix"), (DecodeState, "warm_up"), (DecodeState, "advance")],
)
def test_a_kernel_that_fails_midway_leaves_no_state_behind_and_the_next_run_right(vlm, monkeypatch, owner, name):
    expected = answered(vlm, [ASK] * 2, reuse_features=False)[0]
    vlm.weights.resident.clear()

    def failing(*_):
        raise RuntimeError("planted")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="planted"):
        patch.setattr(owner, name, failing)
        answered(vlm, [ASK] * 2, reuse_features=False)
    gc.collect()
    assert not any(type(each) is DecodeState and each.kernels is vlm.weights.kernels for each in gc.get_objects())
    assert answered(vlm, [ASK] * 2, reuse_features=False)[0] == expected


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_nan_is_an_error_that_names_its_stage(vlm, decoder):
    vlm = Vlm(vlm.weights, decoder=decoder)
    model = vlm.weights.model
    expected = answered(vlm, [ASK])[0]
    for module, stage in ((model.model.visual.merger.norm, "vision encoder"), (model.get_decoder().norm, "prefill")):
        weight = module.weight.clone()
        module.weight.fill_(torch.nan)
        with pytest.raises(FoveaError, match=stage):
            answered(vlm, [ASK], reuse_features=False)
        module.weight.copy_(weight)
    assert answered(vlm, [ASK])[0] == expected


def test_nan_in_one_row_spares_its_neighbour_and_its_successor(vlm, monkeypatch):
    expected, advance, turns = answered(vlm, [ASK])[0][0], DecodeState.advance, count()

    def poisoning(state, *given):
        if next(turns) == 3:
            state.cache.layers[0][1][0].fill_(torch.nan)
        advance(state, *given)

    monkeypatch.setattr(DecodeState, "advance", poisoning)
    outcomes = dict(vlm.run([ASK] * 3, batch_size=2))
    assert "decoder's logits" in str(outcomes[0])
    assert outcomes[1].text == outcomes[2].text == expected


def test_a_second_question_skips_the_encoder(vlm):
    def encoder_ran(vlm, request, **options):
        return bool(answered(vlm, [request], **options)[1]["attention"]["vision"])

    other = replace(ASK, prompt="What else?", seed=3)
    assert encoder_ran(vlm, ASK)
    assert not encoder_ran(vlm, other)
    assert answered(vlm, [other])[0] == answered(vlm, [other], reuse_features=False)[0]
    assert encoder_ran(vlm, ASK, reuse_features=False)
    assert encoder_ran(vlm, replace(ASK, images=[noise(96, 64, seed=9)]))
    assert encoder_ran(vlm, replace(ASK, max_megapixels=0.004))
    assert encoder_ran(Vlm(vlm.weights, vision_attention="eager"), ASK)


def test_the_memory_estimate_reads_no_image_whose_size_is_given(vlm):
    class Unmade(list):
        sizes = ((640, 480), (64, 64))

        def __iter__(self):
            raise AssertionError("an image was made")

    made = [noise(*size) for size in Unmade.sizes]
    assert vlm.working_bytes(replace(ASK, images=Unmade(made))) == vlm.working_bytes(replace(ASK, images=made))


def test_the_feature_cache_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(features, "CACHE_BYTES", 1000)
    cache, cpu = features.FeatureCache(), torch.device("cpu")
    for key in "abc":
        cache.put(key, torch.zeros(100))
        cache.settle()
        cache.get("a", cpu)
    assert [cache.get(key, cpu) is not None for key in "abc"] == [True, False, True]


def test_the_weights_are_freed_with_their_last_user():
    vlm = load(tiny_checkpoint("qwen2_vl"), precision="fp32", device="cpu")
    answered(vlm, [ASK])
    model = weakref.ref(vlm.weights.model)
    del vlm
    gc.collect()
    assert model() is None
