import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import Image

from fovea_vlm.engine.media import frames
from fovea_vlm.engine.media.video import sample
from fovea_vlm.engine.request import Clip, VideoFile
from fovea_vlm.errors import FoveaError
from workbench import films
from workbench.films import damage_frame, film, numbered
from workbench.parity import noise

ROOMY = 10**6


def numbers(clip):
    return films.numbers(clip.frames)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *[(suffix, "libx264") for suffix in ("mp4", "mov", "mkv", "ts", "avi", "flv")],
        *[("webm", "libvpx-vp9"), ("avi", "mpeg4"), ("mp4", "mpeg4"), ("gif", "gif")],
        *[("mov", "libx265"), ("mpg", "mpeg2video"), ("wmv", "wmv2"), ("3gp", "mpeg4")],
    ],
)
def test_frames_are_spread_evenly_with_their_true_times(tmp_path, suffix, codec):
    path = film(tmp_path / f"фильм.{suffix}", range(101), codec=codec)
    clip = sample(path, 5, ROOMY)
    assert numbers(clip) == [0, 25, 50, 75, 100]
    assert clip.times == pytest.approx([0, 2.5, 5, 7.5, 10]) and not clip.notes
    with av.open(str(path)) as container:  # some formats start their clock late
        first = 0 if suffix == "avi" else float(next(container.decode(video=0)).time)
    trimmed = sample(VideoFile(path, start=first + 2.3, duration=1.5), 64, ROOMY)
    assert numbers(trimmed) == list(range(23, 38))
    assert trimmed.times == pytest.approx([step / 10 for step in range(15)])


def test_16_frames_at_8_fps_all_arrive(tmp_path):
    source = BytesIO(film(tmp_path / "a.mp4", range(16), rate=8).read_bytes())
    times = [step / 8 for step in range(16)]
    for given in (VideoFile(source), VideoFile(source), Clip([numbered(step) for step in range(16)], times)):
        clip = sample(given, 16, ROOMY)
        assert (numbers(clip), clip.times) == (list(range(16)), times)


def test_a_variable_frame_rate_is_sampled_by_time(tmp_path):
    clip = sample(film(tmp_path / "screen.mp4", [*range(100, 120), 130, 160, 190, 220]), 5, ROOMY)
    assert (numbers(clip), clip.times) == ([0, 20, 21, 22, 23], [0, 3, 6, 9, 12])


def test_a_long_still_costs_no_frames():
    clip = sample(Clip([numbered(step) for step in range(6)], [0, 1, 2, 3, 4, 100]), 4, ROOMY)
    assert len(set(numbers(clip))) == 4
    assert (clip.times[0], clip.times[-1]) == (0, 100)


def test_one_frame_comes_from_the_middle(tmp_path):
    assert numbers(sample(film(tmp_path / "a.mp4", range(41)), 1, ROOMY)) == [20]


@pytest.fixture
def decoded(monkeypatch):
    """The packets that reach a decoder."""
    sent, packets = [], frames.packets
    monkeypatch.setattr(frames, "packets", lambda *opened: (sent.append(each) or each for each in packets(*opened)))
    return sent


def test_most_of_a_long_video_is_never_decoded(tmp_path, decoded):
    assert numbers(sample(film(tmp_path / "long.mp4", range(250)), 4, ROOMY)) == [0, 83, 166, 249]
    assert 4 <= len(decoded) < 125  # each of a decoder's threads takes a packet in advance


def test_the_frames_are_announced_before_any_is_decoded(tmp_path, decoded):
    told = []
    clip = sample(film(tmp_path / "a.mp4", range(9)), 16, 64 * 32, lambda *plan: told.append((*plan, len(decoded))))
    assert told == [((64, 32), clip.times, 0)] and [frame.size for frame in clip.frames] == [(64, 32)] * 9


def test_a_phone_video_is_upright_and_within_the_budget(tmp_path):
    def white_on_the_left(_):
        return numbered(0b11110000)

    path = film(tmp_path / "a.mov", range(3), draw=white_on_the_left, prepare=lambda s: s.set_display_rotation(-90))
    frame = sample(path, 2, 64 * 32).frames[0]
    assert frame.size == (32, 64)
    assert frame.getpixel((16, 8))[0] > 240 > 15 > frame.getpixel((16, 56))[0]  # a quarter turn clockwise


def test_wide_pixels_are_stretched(tmp_path):
    path = film(tmp_path / "dv.mp4", range(3), prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", 2))
    assert sample(path, 2, ROOMY).frames[0].size == (256, 64)


def test_hd_colours_are_read_with_their_own_matrix(tmp_path):
    with av.open(str(tmp_path / "hd.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=64)
        stream.codec_context.colorspace = 1  # BT.709
        planes = np.repeat(np.array([63, 102, 240], np.uint8), [4096, 1024, 1024])  # pure red in BT.709
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.reshape(96, 64), "yuv420p")))
        container.mux(stream.encode())
    assert sample(tmp_path / "hd.mp4", 1, ROOMY).frames[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


def test_bad_videos_say_what_is_wrong(tmp_path, monkeypatch):
    path = film(tmp_path / "a.mp4", range(20))
    (tmp_path / "half.mp4").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with av.open(str(tmp_path / "song.mp4"), "w") as container:
        audio = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        audio.sample_rate = 8000
        stream = container.add_stream("aac", 8000)
        container.mux([*stream.encode(audio), *stream.encode()])
    for given, message in [
        *[(tmp_path / name, f"{name} cannot be read") for name in ("half.mp4", "empty.mp4", "list.mp4")],
        (tmp_path / "song.mp4", "holds no images"),
        (tmp_path / "gone.mp4", "no file"),
        (VideoFile(path, start=5), "holds no frame"),
        (VideoFile(path, start=-1), "negative"),
        (Clip([], []), "needs frames"),
        (Clip([numbered(0)] * 2, [1, 1]), "must rise"),
        ([numbered(0)], "not list"),
    ]:
        with pytest.raises(FoveaError, match=message):
            sample(given, 4, ROOMY)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(FoveaError, match="pip install av"):
        sample(path, 4, ROOMY)


def test_a_trim_is_on_the_files_clock_as_in_comfyui(tmp_path):
    late = film(tmp_path / "late.mkv", range(14, 54))
    assert numbers(sample(VideoFile(late, start=2, duration=1), 64, ROOMY)) == list(range(6, 16))
    early = sample(VideoFile(late, start=1, duration=1), 64, ROOMY)
    assert numbers(early) == list(range(6)) and early.times[0] == 0
    assert numbers(sample(late, 64, ROOMY)) == list(range(40))


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_file_that_is_cut_off_gets_a_note_unless_the_trim_is_whole(tmp_path, suffix):
    path = film(tmp_path / f"half.{suffix}", range(200), draw=lambda number: noise(128, 64, number))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert f"half.{suffix} may be truncated" in sample(path, 4, ROOMY).notes[0]
    assert not sample(VideoFile(path, duration=5), 4, ROOMY).notes


CODECS = [
    *[("mp4", "libx264"), ("mkv", "libx264"), ("mov", "libx265"), ("webm", "libvpx-vp9"), ("webm", "libvpx")],
    *[("avi", "mpeg4"), ("avi", "libx264"), ("mkv", "mpeg2video"), ("mp4", "libsvtav1")],
]


@pytest.mark.parametrize("damaged", [15, *(pytest.param(each, marks=pytest.mark.full) for each in (12, 20))])
@pytest.mark.parametrize(("suffix", "codec"), CODECS)
def test_a_damaged_frame_gives_way_to_good_ones_with_their_true_times(tmp_path, suffix, codec, damaged):
    with ThreadPoolExecutor() as pool:  # as root, SVT-AV1 leaves its caller's thread at real-time priority
        path = pool.submit(film, tmp_path / f"a.{suffix}", range(41), codec=codec).result()
    damage_frame(path, damaged)
    first, middle, last = numbers(clip := sample(path, 3, ROOMY))
    assert (first, last) == (0, 40) and abs(middle - 20) <= 5
    assert clip.times == pytest.approx([0, middle / 10, 4])
    assert clip.notes or middle == 20
    every = sample(path, 64, ROOMY)
    assert every.times == pytest.approx([number / 10 for number in numbers(every)]) and len(every.frames) > 24
    assert f"a.{suffix} is damaged at about" in every.notes[0]


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"),
    [("avi", "mjpeg", "yuvj420p"), ("mov", "prores", "yuv422p10le"), ("mov", "png", "rgb24")],
)
@pytest.mark.parametrize(("damaged", "taken"), [(0, [1, 4, 8]), (4, [0, 3, 8]), (8, [0, 4, 7])])
def test_where_frames_stand_alone_the_very_next_one_is_taken(tmp_path, suffix, codec, pixels, damaged, taken):
    path = film(tmp_path / f"a.{suffix}", range(9), rate=8, codec=codec, pixels=pixels)
    damage_frame(path, damaged)
    clip = sample(path, 3, ROOMY)
    assert (numbers(clip), clip.times) == (taken, [number / 8 for number in taken])
    assert f"damaged at about {damaged / 8:.1f} s" in clip.notes[0]


def test_damage_in_a_clip_with_one_keyframe_does_not_cost_the_rest(tmp_path):
    path = film(tmp_path / "a.mp4", range(81), keyframe_every=250)
    damage_frame(path, 10)
    clip = sample(path, 3, ROOMY)
    assert clip.times == [0, 4, 8] and "damaged" in clip.notes[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_video_whose_second_half_is_zeros_gives_its_first_half(tmp_path, suffix):
    path = film(tmp_path / f"a.{suffix}", range(200))
    content = path.read_bytes()
    end = content.rfind(b"moov") - 4 if suffix == "mp4" else len(content)
    path.write_bytes(content[: end // 2].ljust(end, b"\0") + content[end:])
    clip = sample(path, 8, ROOMY)
    slack = 0.21 if suffix == "avi" else 0  # nothing says how many frames before its last one are missing
    assert clip.times == pytest.approx([number / 10 for number in numbers(clip)], abs=slack) and len(clip.frames) > 2
    assert clip.notes or suffix == "ts"  # which states no length


def test_a_recording_that_starts_between_keyframes_is_not_called_damaged(tmp_path):
    path = film(tmp_path / "a.ts", range(60))
    path.write_bytes(path.read_bytes()[188 * 12 :])
    clip = sample(path, 4, ROOMY)
    assert (numbers(clip)[0], numbers(clip)[-1]) == (12, 59)
    assert len(clip.notes) == 1 and "cut between keyframes" in clip.notes[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv"])
def test_a_start_that_is_lost_with_its_keyframe_gets_a_note(tmp_path, suffix):
    path = film(tmp_path / f"a.{suffix}", range(30))
    damage_frame(path, 0)
    clip = sample(path, 2, ROOMY)
    assert numbers(clip) == [12, 29] and clip.times == pytest.approx([1.2, 2.9]) and len(clip.notes) == 1
    assert "damaged" in clip.notes[0]
    assert not sample(VideoFile(path, start=1.5), 2, ROOMY).notes


def test_an_animated_webp_is_read_as_frames(tmp_path):
    first, *others = map(numbered, range(6))
    lengths = [100, 100, 300, 500, 1000, 40]
    first.save(path := tmp_path / "a.webp", save_all=True, append_images=others, duration=lengths)
    clip = sample(path, 16, ROOMY)
    assert (numbers(clip), clip.times) == (list(range(6)), [0, 0.1, 0.2, 0.5, 1, 2])
    assert numbers(sample(VideoFile(BytesIO(path.read_bytes())), 3, ROOMY)) == [0, 4, 5]
    trimmed = sample(VideoFile(path, 0.2, 1), 16, 64 * 32)
    assert (trimmed.times, trimmed.frames[0].size) == ([0, 0.3, 0.8], (64, 32))
    first.save(tmp_path / "still.webp")
    assert sample(tmp_path / "still.webp", 16, ROOMY).times == [0]
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(FoveaError, match=r"a\.webp cannot be read: the file is truncated"):
        sample(path, 16, ROOMY)


def half_hidden(number):
    image = Image.new("RGBA", (128, 64), (255, 0, 0, 0))
    image.paste((0, 0, 200 + number, 255), (64, 0, 128, 64))
    return image


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"),
    [
        *[("webm", "libvpx-vp9", "yuva420p"), ("webm", "libvpx", "yuva420p"), ("mkv", "ffv1", "yuva420p")],
        *[("mov", "prores_ks", "yuva444p10le"), ("mov", "qtrle", "argb"), ("mov", "png", "rgba")],
        *[(suffix, "Pillow", "") for suffix in ("webp", "gif", "png")],
    ],
)
def test_transparency_is_shown_on_white(tmp_path, suffix, codec, pixels):
    path = tmp_path / f"a.{suffix}"
    if codec == "Pillow":
        half_hidden(0).save(path, save_all=True, append_images=[half_hidden(15), half_hidden(30)], duration=100)
    else:
        film(path, range(30), codec=codec, pixels=pixels, draw=half_hidden)
    clip = sample(path, 2, 64 * 32)
    assert len(clip.frames) == 2 and not clip.notes
    for frame, blue in zip(clip.frames, (200, 230), strict=True):
        assert frame.getpixel((8, 16)) == pytest.approx((255, 255, 255), abs=4)
        assert frame.getpixel((56, 16)) == pytest.approx((0, 0, blue), abs=12)


@pytest.mark.parametrize("suffix", ["ts", "mpg"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("clocks", [(0, 0, 0), (9000, 50, 70000), (0, 30, 60)], ids=["equal", "apart", "continuous"])
def test_files_that_were_joined_get_one_clock(tmp_path, suffix, codec, clocks):
    joined = b""
    for part, clock in enumerate(clocks):
        stamps, path = range(clock + 5, clock + 35), tmp_path / f"a.{suffix}"
        joined += film(
            path, stamps, codec=codec, draw=lambda number, part=part: numbered(30 * part + number)
        ).read_bytes()
    path.write_bytes(joined)
    clip = sample(path, 128, ROOMY)
    assert (numbers(clip), clip.notes) == (list(range(90)), [])
    assert clip.times == pytest.approx([number / 10 for number in range(90)])


def test_an_mpg_whose_frames_share_stamps_keeps_every_frame_and_its_pause(tmp_path):
    def grainy(number):
        pixels = np.array(numbered(number))
        pixels[:20] = np.random.default_rng(number).integers(0, 255, pixels[:20].shape)
        return Image.fromarray(pixels)

    stamps = [*range(50), *range(150, 200)]
    path = film(tmp_path / "camera.mpg", stamps, rate=25, draw=grainy)
    with av.open(str(path)) as container:
        assert any(packet.size and packet.pts is None for packet in container.demux(video=0))
    clip = sample(path, 128, ROOMY)
    assert (numbers(clip), clip.notes) == (list(range(100)), [])
    assert clip.times == pytest.approx([stamp / 25 for stamp in stamps])


@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "wmv2"])  # which hold back two frames, one and none
def test_an_avi_with_a_variable_rate_has_its_true_times(tmp_path, codec):
    stamps = [0, 1, 2, 3, 10, 11, 20, 30, 31, 32, 50, 51, 52]
    path = film(tmp_path / "screen.avi", stamps, codec=codec)
    clip = sample(path, 16, ROOMY)
    assert (numbers(clip), clip.notes) == (list(range(13)), [])
    assert clip.times == pytest.approx([stamp / 10 for stamp in stamps])
    assert numbers(sample(VideoFile(path, 1, 2.05), 16, ROOMY)) == [4, 5, 6, 7]


@pytest.mark.parametrize("setting", ["intra-refresh=1", "open-gop=1"])
def test_keyframes_that_lean_on_earlier_frames_are_no_damage(tmp_path, setting):
    path = film(tmp_path / "a.mp4", range(100), prepare=lambda stream: stream.options.update({"x264-params": setting}))
    assert setting.replace("-", "_").encode() in path.read_bytes()
    clip = sample(path, 4, ROOMY)
    assert (numbers(clip), clip.notes) == ([0, 33, 66, 99], [])
