import sys
from io import BytesIO

import av
import numpy as np
import pytest

from fovea_vlm.engine.media import video
from fovea_vlm.engine.media.video import sample
from fovea_vlm.engine.request import Clip, VideoFile
from fovea_vlm.errors import FoveaError
from workbench.films import film, numbered
from workbench.parity import noise

ROOMY = 10**6


def numbers(clip):
    return [int(np.packbits(np.asarray(frame.convert("L"))[32, 8::16] > 128)[0]) for frame in clip.frames]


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


def test_most_of_a_long_video_is_never_decoded(tmp_path, monkeypatch):
    path = film(tmp_path / "long.mp4", range(250))
    with video._opened(VideoFile(path)) as opened:
        timeline = video._timeline(*opened, 100)
    decoded, time = [], video._time
    monkeypatch.setattr(video, "_timeline", lambda *_: timeline)
    monkeypatch.setattr(video, "_time", lambda *arguments: decoded.append(1) or time(*arguments))
    assert numbers(sample(path, 4, ROOMY)) == [0, 83, 166, 249]
    assert len(decoded) < 50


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
