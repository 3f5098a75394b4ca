"""Fovea Generate, on tiny random models."""

import json

import pytest

from workbench.hosting import Flow

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]


def frames(flow, asked):
    return [reply["frames"] for reply in flow.report(asked)["replies"]]


def prompt_tokens(flow, asked):
    return flow.report(asked)["replies"][0]["prompt_tokens"]


def test_a_batch_gives_plain_strings_in_order_that_a_text_encoder_takes(flow, vlm):
    batch = flow.ask(vlm, images=flow.add("NeighbourImages", count=4), max_tokens=12)
    alone = [flow.ask(vlm, images=flow.add("NeighbourImages", first=index), max_tokens=12) for index in range(4)]
    encoded = flow.add("PreviewAny", source=flow.add("CLIPTextEncode", clip=flow.add("NeighbourClip"), text=batch))
    wired = flow.add("PreviewAny", source=batch)
    flow.run()
    texts = flow.shown(wired)
    assert texts == flow.shown(batch) == [flow.shown(node)[0] for node in alone]
    assert len(set(texts)) == len(set(flow.shown(encoded))) == 4
    assert flow.report(batch)["batch_size"] == 4


def test_references_of_other_sizes_reach_every_prompt(flow, vlm):
    two = flow.add("NeighbourImages", count=2)
    references = {
        "references.reference0": flow.add("NeighbourImages", width=320, height=64),
        "references.reference1": flow.add("NeighbourImages", width=64, height=128),
    }
    each = flow.ask(vlm, images=two, **references)
    together = flow.ask(vlm, images=two, batch_mode="together", **references)
    only_references = flow.ask(vlm, **references)
    flow.run()
    assert [frames(flow, node) for node in (each, together, only_references)] == [[3, 3], [4], [2]]


@pytest.mark.parametrize(
    ("width", "height", "channels"), [(6000, 4000, 3), (1, 1, 3), (4000, 10, 3), (96, 64, 4), (96, 64, 1)]
)
def test_odd_images_are_resized_to_the_budget_and_answered(flow, vlm, width, height, channels):
    image = flow.add("NeighbourImages", width=width, height=height, channels=channels)
    asked = flow.ask(vlm, images=image, prompt="What?", max_megapixels=0.125)
    flow.run()
    assert flow.shown(asked)[0]
    assert prompt_tokens(flow, asked) < 0.125 * 2**20 / 32**2 + 40


def test_a_batch_as_video_keeps_every_frame_and_its_rate(flow, vlm):
    clip = flow.add("NeighbourImages", count=16)
    at_8, at_1 = (flow.ask(vlm, images=clip, batch_mode="video", fps=fps, max_tokens=24) for fps in (8, 0.01))
    in_memory = flow.ask(vlm, video=flow.add("CreateVideo", images=clip, fps=8), max_tokens=24)
    flow.run()
    assert frames(flow, at_8) == frames(flow, in_memory) == [16]
    assert flow.shown(at_8) == flow.shown(in_memory) != flow.shown(at_1)


def test_a_video_file_is_sampled_within_its_trim_and_crop(flow, vlm):
    video = flow.add("LoadVideo", file="example.mp4")
    whole = flow.ask(vlm, video=video, max_frames=12)
    trimmed = flow.ask(vlm, video=flow.add("Video Slice", video=video, start_time=1.0, duration=0.5))
    cropped = flow.ask(vlm, video=flow.add("NeighbourLazyCrop", video=video), max_frames=12)
    flow.run()
    assert [frames(flow, node) for node in (whole, trimmed, cropped)] == [[12], [4], [12]]
    assert prompt_tokens(flow, cropped) < prompt_tokens(flow, whole)


def test_audio_reaches_a_model_that_hears(flow):
    gemma = flow.add("FoveaLoadModel", model="google/gemma-4-E2B-it")
    heard = flow.ask(gemma, audio=flow.add("LoadAudio", audio="example.wav"), prompt="What is said?")
    silent = flow.ask(gemma, prompt="What is said?")
    flow.run()
    assert 25 <= prompt_tokens(flow, heard) - prompt_tokens(flow, silent) < 32  # a second, at 40 ms a token


def test_each_conversation_of_a_batch_goes_on_with_its_own_image(flow, vlm):
    first = flow.ask(vlm, images=flow.add("NeighbourImages", count=2))
    second = flow.ask(vlm, history=(first[0], 3), prompt="And then?", max_tokens=12)
    third = flow.ask(vlm, history=(second[0], 3), prompt="Why?")
    flow.run()
    assert len(set(flow.shown(second))) == 2
    assert frames(flow, third) == [1, 1]
    assert prompt_tokens(flow, first) < prompt_tokens(flow, second) < prompt_tokens(flow, third)


def test_reasoning_has_its_own_output_and_a_cut_is_flagged(flow):
    thinker = flow.add("FoveaLoadModel", model="Qwen/Qwen3.5-4B")
    on, off = (flow.ask(thinker, prompt="Why?", thinking=switch, max_tokens=16) for switch in ("on", "off"))
    reasoning = [flow.add("PreviewAny", source=(node[0], 1)) for node in (on, off)]
    flow.run()
    assert flow.shown(on) == [""] and flow.shown(reasoning[0])[0]
    assert flow.shown(off)[0] and flow.shown(reasoning[1]) == [""]
    assert any("truncated" in warning for warning in flow.shown(on, "warnings"))


def test_seeds_and_schemas_reach_the_sampler(flow, vlm):
    def sampled(**inputs):
        return flow.ask(vlm, prompt="Say.", sampling="custom", temperature=1.5, max_tokens=16, **inputs)

    one, same, other = sampled(seed=2**64 - 1), sampled(seed=2**64 - 1), sampled(seed=2)
    chosen = sampled(json_schema='{"enum": ["red", "green"]}')
    flow.run()
    assert flow.shown(one) == flow.shown(same) != flow.shown(other)
    assert json.loads(flow.shown(chosen)[0]) in ("red", "green")
    assert not any("truncated" in warning for warning in flow.shown(chosen, "warnings"))


def test_a_users_preset_is_listed_and_an_edit_to_it_runs_the_node_again(server, flow, vlm):
    preset = server.home / "user" / "fovea" / "presets" / "légende.txt"
    preset.write_text("Name it.", encoding="utf-8")
    listed = server.ask("/object_info/FoveaGenerate")["FoveaGenerate"]["input"]["required"]["preset"][1]["options"]
    assert "légende" in listed
    asked = flow.ask(vlm, images=flow.add("NeighbourImages"), preset="légende")
    flow.run()
    short = prompt_tokens(flow, asked)
    assert asked[0] in flow.run().cached
    preset.write_text("Name it, and say a great deal more about it.", encoding="utf-8")
    flow.run()
    assert prompt_tokens(flow, asked) > short
    preset.write_text("Name it.", encoding="utf-16")
    assert "UTF-8" in flow.failure()[1]


def test_the_page_gets_growing_text_and_progress_but_not_every_token(flow, vlm):
    asked = flow.ask(vlm, prompt="Go on.", max_tokens=300)
    events, _ = flow.follow()
    mine = [event for event in events if event["data"].get("node") == asked[0]]
    texts = [event["data"]["text"] for event in mine if event["type"] == "fovea.text"]
    steps = [event["data"] for event in mine if event["type"] == "progress"]
    assert all(flow.shown(asked)[0].startswith(text) for text in texts)
    assert 1 < len(texts) <= flow.report(asked)["seconds"]["total"] / 0.1 + 2
    assert steps and {step["max"] for step in steps} == {300}


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_cancel_stops_an_answer_and_the_next_is_right(server, decoder):
    def question(**inputs):
        flow = Flow(server)
        vlm = flow.add("FoveaLoadModel", decoder=decoder)
        return flow, flow.ask(vlm, images=flow.add("NeighbourImages", count=2), **inputs)

    before, asked = question(seed=1)
    before.run()
    assert question(max_tokens=20_000)[0].follow(cancel_at=lambda live: live["node"] == asked[0])[1].cancelled
    after, _ = question(seed=2)
    assert asked[0] not in after.run().cached
    assert after.shown(asked) == before.shown(asked)


def test_count_gives_each_seeds_answer_in_one_batch(flow, vlm):
    varied = {"images": flow.add("NeighbourImages", count=2), "sampling": "custom", "temperature": 1.5}
    counted = flow.ask(vlm, seed=2**64 - 1, count=2, **varied)
    last, first = (flow.ask(vlm, seed=seed, **varied) for seed in (2**64 - 1, 0))
    greedy = flow.ask(vlm, prompt="Say.", count=2)
    flow.run()
    assert flow.shown(counted) == [flow.shown(node)[image] for image in (0, 1) for node in (last, first)]
    assert flow.report(counted)["batch_size"] == 4 and flow.shown(counted, "marks") == ["truncated"] * 4
    assert ["the same" in " ".join(flow.shown(node, "warnings")) for node in (counted, greedy)] == [False, True]


def test_a_list_of_images_is_one_question_unless_each_is_asked_about(flow, vlm):
    batch = flow.add("NeighbourImages", count=4)
    singles, pairs = (flow.add("RebatchImages", images=batch, batch_size=size) for size in (1, 2))
    modes = ("each", "together", "video")
    listed, batched = ([flow.ask(vlm, images=images, batch_mode=mode) for mode in modes] for images in (singles, batch))
    clips = flow.ask(vlm, images=pairs, batch_mode="video")
    flow.run()
    assert [frames(flow, node) for node in (*listed, clips)] == [[1] * 4, [4], [4], [2, 2]]
    assert list(map(flow.shown, listed)) == list(map(flow.shown, batched))


def anything(flow, source):
    """The value through an output that fits any input."""
    return flow.add("ComfySwitchNode", switch=True, on_true=source, on_false=source)


def test_a_number_wired_into_a_text_input_is_taken_as_text(flow, vlm):
    number = anything(flow, flow.add("PrimitiveInt", value=42))
    wired, typed = (flow.ask(vlm, prompt=text, system_prompt=text) for text in (number, "42"))
    flow.run()
    assert flow.shown(wired) == flow.shown(typed)


BAD_REQUESTS = {
    "`system_prompt` takes text": lambda flow: {
        "prompt": "Say.",
        "system_prompt": anything(flow, flow.add("NeighbourImages")),
    },
    "count must be": lambda flow: {"prompt": "Say.", "count": flow.add("PrimitiveInt", value=0)},
    "nothing to ask about": lambda flow: {"prompt": " \n"},
    "context": lambda flow: {"prompt": "é~" * 140_000},
    "cannot hear": lambda flow: {"audio": flow.add("LoadAudio", audio="example.wav")},
    "NaN": lambda flow: {"images": flow.add("NeighbourImages", gain="nan")},
    "not empty": lambda flow: {"images": flow.add("NeighbourImages", count=0)},
    "line 1": lambda flow: {"prompt": "Say.", "json_schema": '{"type": "object",}'},
    "Keep one": lambda flow: {
        "images": flow.add("NeighbourImages", count=2),
        "video": flow.add("LoadVideo", file="example.mp4"),
        "batch_mode": "video",
    },
}


@pytest.mark.parametrize("words", BAD_REQUESTS)
def test_a_bad_request_is_explained_on_the_node_and_the_next_works(server, flow, vlm, words):
    flow.ask(vlm, **BAD_REQUESTS[words](flow))
    node, message = flow.failure()
    assert node == "FoveaGenerate" and words in message
    after = Flow(server)
    asked = after.ask(after.add("FoveaLoadModel"), prompt=words)
    after.run()
    assert after.shown(asked)[0]


@pytest.mark.parametrize("gains", [("1e4", "1e6"), ("0", "-1")])
def test_values_beyond_white_or_black_are_clipped(server, gains):
    reused = []
    for gain in gains:
        flow = Flow(server)
        asked = flow.ask(flow.add("FoveaLoadModel"), images=flow.add("NeighbourImages", width=80, gain=gain))
        flow.run()
        reused.append(flow.report(asked)["reused_features"])
    assert reused[1] == 1  # so both gave the same pixels
