"""Images under the pixel budget, video with its times, and audio."""

import math
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from fovea_vlm.engine.chat.prompt import Prompter
from fovea_vlm.engine.loading.transformers_folder import TransformersFolder
from fovea_vlm.engine.media.audio import as_heard
from fovea_vlm.engine.media.budget import MEGAPIXEL
from fovea_vlm.engine.media.pixels import encoder_inputs
from fovea_vlm.engine.request import Audio, Clip, Request, Turn
from fovea_vlm.errors import FoveaError
from workbench.checkpoints.templates import chat_template
from workbench.checkpoints.vocabulary import stand_in_tokenizer
from workbench.parity import noise

# Each family's placeholder, and the pixels that one of them stands for in its tiny checkpoint.
SEEING = {
    "qwen2_5_vl": ("<|image_pad|>", 28**2),
    "qwen3_vl": ("<|image_pad|>", 32**2),
    "gemma3": ("<image_soft_token>", 28**2),
    "gemma4_e2b": ("<|image|>", 96**2),
    "gemma4_12b": ("<|image|>", 96**2),
    "smolvlm": ("<image>", 128**2),
    "paligemma2": ("<image>", 14**2),
}
CLIP = Clip([noise(96, 64, seed) for seed in range(16)], [index / 8 for index in range(16)])


def tone(seconds, rate, hertz=440):
    wave = np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate, dtype=np.float32)
    return Audio(np.stack([wave, wave / 2]), rate)


@pytest.mark.parametrize("name", SEEING)
def test_images_of_every_shape_all_reach_the_prompt_within_the_budget(kit, name):
    sizes = [(6000, 4000), (1, 1), (4000, 10), (3, 9000), (640, 480)]
    images = [Image.new(mode, size) for mode, size in zip(["RGB", "RGBA", "L", "RGB", "P"], sizes, strict=True)]
    request = Request("Compare them.", images)
    prompt = kit(name).prompter.build(request)
    token, pixels = SEEING[name]
    assert prompt.frames == len(prompt.seen_sizes) == 5
    assert max(map(math.prod, prompt.seen_sizes)) <= MEGAPIXEL
    assert kit(name).count(prompt, token) * pixels == sum(map(math.prod, prompt.seen_sizes))
    assert 0.9 * prompt.tokens <= kit(name).prompter.estimate_tokens(request) <= 1.2 * prompt.tokens + 80


@pytest.mark.parametrize(
    ("name", "megapixels", "seen", "tokens"),
    [
        ("qwen3_vl", 1.0, (1024, 1024), 1024),
        ("qwen3_vl", 0.25, (512, 512), 256),
        ("qwen2_5_vl", 1.0, (1008, 1008), 1296),
        ("smolvlm", 1.0, (512, 512), 16),
        ("smolvlm", 1.25, (1024, 1024), 5 * 16),
        ("smolvlm", 64, (2048, 2048), 17 * 16),
        ("Qwen2-VL-2B-Instruct", 2.0, (1428, 1428), 2601),  # above the limit in its own processor's settings
        ("Qwen3-VL-4B-Instruct", 0.02, (128, 128), 16),  # and below it
        ("gemma-4-E4B-it", 0.2, (384, 384), 64),
        ("gemma-4-E4B-it", 1.0, (768, 768), 256),
        ("gemma-4-E4B-it", 2.5, (1584, 1584), 1089),
    ],
)
def test_the_budget_sets_the_size(kit, name, megapixels, seen, tokens):
    prompt = kit(name).build("", [Image.new("RGB", (2048, 2048))], max_megapixels=megapixels)
    assert (prompt.seen_sizes, prompt.notes) == ((seen,), [])
    assert kit(name).count(prompt, kit(name).processor.image_token) == tokens


def test_qwens_seen_sizes_are_those_of_its_grid(kit):
    prompt = kit("qwen2_5_vl").build("", [noise(1600, 400), noise(33, 700), noise(5001, 3333)], max_megapixels=0.3)
    assert list(prompt.seen_sizes) == [(14 * w, 14 * h) for _, h, w in prompt.inputs["image_grid_thw"].tolist()]


@pytest.mark.parametrize(("name", "note"), [("gemma3", "no effect"), ("gemma4_e2b", "was raised")])
def test_a_budget_that_cannot_be_met_is_noted(kit, name, note):
    assert note in kit(name).build("", [noise(64, 64)], max_megapixels=0.05).notes[0]
    assert kit(name).build("No image", max_megapixels=0.05).notes == []


def test_a_family_that_fovea_does_not_know_gets_its_images():
    tokenizer = stand_in_tokenizer("idefics3", 1024)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    processor = transformers.LlavaProcessor(images, tokenizer, 14, chat_template=chat_template("SmolVLM"))
    prompter = Prompter(processor, transformers.LlavaConfig(), None)
    prompt = prompter.build(Request("Hello <image>", [noise(3000, 2000)], Clip(CLIP.frames[:2], [0, 1])))
    assert prompt.inputs["pixel_values"].shape == (3, 3, 28, 28)
    assert (prompt.inputs["input_ids"] == processor.image_token_id).sum() == 3 * 4


def test_smolvlm2_loads_without_num2words_and_gets_the_inputs_of_its_own_processor(tmp_path, monkeypatch):
    parts = transformers.SmolVLMImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    package = "transformers.models.smolvlm.processing_smolvlm.num2words"
    monkeypatch.setattr(package, str)
    own = transformers.SmolVLMProcessor(
        parts, stand_in_tokenizer("idefics3", 1024), transformers.SmolVLMVideoProcessor(), 4, chat_template("SmolVLM")
    )
    monkeypatch.setattr(package, None)
    config = transformers.SmolVLMConfig()
    for part in (own, config):
        part.save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    processor = TransformersFolder(tmp_path).processor()
    request = Request("Hello", [noise(1500, 700)], Clip(CLIP.frames[:2], [0, 1]), max_megapixels=1.25)
    prompt, expected = (Prompter(each, config, None).build(request) for each in (processor, own))
    assert prompt.inputs.keys() == expected.inputs.keys()
    assert all(torch.equal(prompt.inputs[name], values) for name, values in expected.inputs.items())
    assert prompt.inputs["pixel_values"].shape == (1, 2 + 1 + 2, 3, 512, 512)
    assert (prompt.inputs["input_ids"] == processor.image_token_id).sum() == 5 * 4


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma4_e2b"])
def test_a_compact_prompt_gives_the_same_inputs(kit, name):
    request = Request("Hi", [noise(200, 100)], CLIP, max_frames=3)
    plain, compact = (kit(name).prompter.build(request, compact) for compact in (False, True))
    assert "pixel_values" not in compact.inputs
    finished = compact.inputs | encoder_inputs(compact.images, torch.device("cpu"))
    if compact.video_scaling:
        finished["pixel_values_videos"] = compact.video_scaling.applied(finished["pixel_values_videos"])
    finished = {key: finished[key] for key in plain.inputs}
    torch.testing.assert_close(finished, plain.inputs, rtol=0, atol=0)


def test_one_question_about_other_images_gets_its_own_tokens(kit):
    prompter, small, large = kit("qwen3_vl").prompter, noise(64, 64), noise(160, 96)
    asked = [("A <|im_end|>", [small]), ("A <|im_end|>", [large]), ("A <think>", [small]), ("B", [small])]
    for request in (Request(*each) for each in (*asked, ("B", [large, small]), ("B", [small, large]))):
        plain, compact = (prompter.build(request, compact).inputs for compact in (False, True))
        assert compact.keys() == plain.keys() - {"pixel_values"}
        assert all(torch.equal(compact[name], plain[name]) for name in compact)


def test_the_media_key_follows_pixels_and_budget_only(kit):
    build, image = kit("qwen3_vl").build, Image.new("RGB", (96, 64))
    dotted = image.copy()
    dotted.putpixel((95, 63), (0, 0, 1))

    def keys(prompt):
        return tuple(each.key for each in prompt.images)

    assert keys(build("a", [image])) == keys(build("b", [image.copy()], seed=1))
    different = [
        build("a", [image]),
        build("a", [dotted]),
        build("a", [Image.new("RGB", (64, 96))]),
        build("a", [image, image]),
        build("a", [image], max_megapixels=0.002),
        build("a", video=Clip([image], [0])),
    ]
    assert len({keys(prompt) for prompt in different}) == len(different)
    assert keys(build("a")) == ()


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "Qwen3-VL-4B-Instruct"])
def test_qwen3_gets_every_frame_in_stamped_pairs(kit, name):
    prompt = kit(name).build("What happens?", video=CLIP)
    stamps = ["0.1", "0.3", "0.6", "0.8", "1.1", "1.3", "1.6", "1.8"]
    pairs = "".join(f"<{stamp} seconds><|vision_start|><|video_pad|><|vision_end|>" for stamp in stamps)
    assert f"user\n{pairs}What happens?" in kit(name).shown(prompt)
    assert (prompt.frames, prompt.inputs["video_grid_thw"][0, 0]) == (16, 8)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "Qwen2.5-VL-3B-Instruct"])
def test_qwen2_gets_every_frame_and_a_line_of_times(kit, name):
    prompt = kit(name).build("What happens?", video=CLIP)
    assert re.findall(r"\d\.\d\d", kit(name).shown(prompt)) == [f"{time:.2f}" for time in CLIP.times]
    assert prompt.inputs["video_grid_thw"][0, 0] == 8
    if name != "qwen2_vl":
        assert prompt.inputs["second_per_grid_ts"].tolist() == [0.25]


@pytest.mark.parametrize("name", ["gemma4_e2b", "gemma4_12b", "gemma-4-E4B-it"])
def test_gemma4_gets_videos_of_different_lengths_in_its_own_stamps(kit, name):
    earlier = Turn(Request("And this?", video=Clip(CLIP.frames[:2], [0, 61.5])), "No.")
    prompt = kit(name).build("What happens?", video=Clip(CLIP.frames[:3], [0, 1, 2]), history=[earlier])
    frame = "<|image><|video|><image|>"
    assert f"00:00 {frame} 01:01 {frame}And this?" in kit(name).shown(prompt)
    assert f"00:00 {frame} 00:01 {frame} 00:02 {frame}What happens?" in kit(name).shown(prompt)
    assert prompt.frames == prompt.inputs["pixel_values_videos"].shape[:-2].numel() == 5


@pytest.mark.parametrize(("frames", "warned"), [(60, False), (61, True)])
def test_gemma4_warns_of_more_frames_than_its_guide_allows(kit, frames, warned):
    prompt = kit("gemma4_e2b").build("", video=Clip([CLIP.frames[0]] * frames, range(frames)), max_frames=frames)
    assert (prompt.frames, any("up to 60 frames" in note for note in prompt.notes)) == (frames, warned)


@pytest.mark.parametrize("name", ["gemma3", "smolvlm"])
def test_a_model_without_video_gets_stamped_images(kit, name):
    prompt = kit(name).build("What happens?", video=CLIP)
    assert re.findall(r"Frame at (\S+) s:", kit(name).shown(prompt)) == [f"{time:.2f}" for time in CLIP.times]
    assert prompt.frames == prompt.inputs["pixel_values"].shape[:-3].numel() == 16


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma4_e2b", "smolvlm"])
@pytest.mark.parametrize("size", [(1, 1), (4000, 10)])
def test_a_video_of_one_odd_frame(kit, name, size):
    assert kit(name).build("", video=Clip([Image.new("RGB", size)], [0])).frames == 1


def test_a_frame_gets_a_quarter_of_the_budget(kit):
    prompt = kit("qwen3_vl").build("", video=Clip([Image.new("RGB", (1500, 1500))] * 9, range(9)), max_frames=4)
    assert prompt.inputs["video_grid_thw"].tolist() == [[2, 32, 32]]


@pytest.mark.parametrize("name", ["gemma4_e2b", "gemma4_12b", "gemma-4-E4B-it"])
def test_audio_follows_the_text_at_25_tokens_a_second(kit, name):
    prompt = kit(name).build("Transcribe.", audio=tone(2, 44100), history=[Turn(Request(audio=tone(1, 16000)), "Hm.")])
    assert "Transcribe.<|audio><|audio|><audio|>" in kit(name).shown(prompt)
    assert kit(name).count(prompt, "<|audio|>") == 75


def test_thirty_seconds_are_heard_whole_and_more_is_refused(kit):
    model = kit("gemma4_e2b")
    assert model.count(model.build(audio=tone(30, 48000)), "<|audio|>") == 750
    with pytest.raises(FoveaError, match=r"lasts 30\.50 s.*hears 30 s"):
        model.build(audio=tone(30.5, 8000))


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_resampling_keeps_pitch_length_and_level(rate):
    heard = as_heard(tone(1, rate), 16000, 30)
    assert len(heard) == 16000
    assert np.abs(np.fft.rfft(heard)).argmax() == 440
    assert heard[100:-100].max() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros((16000, 2), np.float32), "channels, samples"),
        (np.zeros(16000, np.float32), "channels, samples"),
        (np.zeros((1, 16000), np.int16), "floats"),
        (np.full((1, 16000), np.nan, np.float32), "NaN"),
    ],
)
def test_a_bad_audio_is_refused(kit, samples, message):
    with pytest.raises(FoveaError, match=message):
        kit("gemma4_e2b").build(audio=Audio(samples, 16000))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("qwen3", {"images": [CLIP.frames[0]]}, "only text"),
        ("gemma3_text", {"video": CLIP}, "only text"),
        ("qwen3", {"history": [Turn(Request("", [CLIP.frames[0]]), "A cat.")]}, "only text"),
        ("qwen3_vl", {"audio": tone(1, 16000)}, "cannot hear"),
        ("gemma4_26b", {"audio": tone(1, 16000)}, "cannot hear"),
    ],
)
def test_what_a_model_cannot_take_is_an_error(kit, name, fields, message):
    with pytest.raises(FoveaError, match=message):
        kit(name).build("Hello", **fields)
