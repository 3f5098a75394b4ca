"""A cancelled run leaves no reader at work."""

from concurrent.futures import CancelledError
from threading import Event

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.cancellation import cancelled_by
from fovea_vlm.engine.chat import prompt_media
from fovea_vlm.engine.media.video import sample
from fovea_vlm.engine.request import Clip
from workbench.checkpoints import tiny_checkpoint
from workbench.films import film, numbered

FRAMES = [numbered(number) for number in range(8)]
PATIENCE = 60  # seconds, which only a failing test waits


@pytest.mark.parametrize("kind", ["mp4", "webp", "clip"])
def test_a_cancel_is_seen_between_frames(tmp_path, kind):
    film(tmp_path / "a.mp4", range(8))
    FRAMES[0].save(tmp_path / "a.webp", save_all=True, append_images=FRAMES[1:])
    video, cancel = Clip(FRAMES, range(8)) if kind == "clip" else tmp_path / f"a.{kind}", Event()
    with cancelled_by(cancel):
        assert len(sample(video, 8, 10**6).frames) == 8
        with pytest.raises(CancelledError):
            sample(video, 8, 10**6, admit=lambda *_: cancel.set())


@pytest.mark.parametrize("decoder", ["auto", pytest.param("stock", marks=pytest.mark.full)])
def test_ctrl_c_stops_the_reader_of_a_video(tmp_path, monkeypatch, decoder):
    reading, interrupted, ended, endings = Event(), Event(), Event(), []

    def slow_sample(video, frames, pixels, _):
        try:
            endings.append(sample(video, frames, pixels, lambda *_: reading.set() or interrupted.wait(PATIENCE)))
        except CancelledError:
            endings.append("cancelled")
            raise
        finally:
            ended.set()

    def press_ctrl_c(*_):
        if reading.is_set():
            raise KeyboardInterrupt

    monkeypatch.setattr(prompt_media, "sample", slow_sample)
    vlm = load(tiny_checkpoint("qwen3_vl"), device="cpu", decoder=decoder)
    with pytest.raises(KeyboardInterrupt):
        list(vlm.run([Request("Hi", video=film(tmp_path / "a.mp4", range(8)))], watch=press_ctrl_c))
    interrupted.set()
    assert ended.wait(PATIENCE) and endings == ["cancelled"]
