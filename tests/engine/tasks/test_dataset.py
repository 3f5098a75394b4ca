import errno
import os
import shutil
import threading
import tracemalloc
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fovea_vlm.engine.request import Request
from fovea_vlm.engine.tasks import dataset_files
from fovea_vlm.engine.tasks.dataset import caption_folder
from fovea_vlm.engine.tasks.dataset_history import History
from fovea_vlm.engine.tasks.dataset_survey import Options, Survey
from fovea_vlm.engine.vlm import Vlm, load
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.films import film

QUESTION = Request(prompt="Describe it.", max_tokens=6, sampling="greedy", max_megapixels=0.01)


class Cancel(BaseException):
    pass


@pytest.fixture(scope="module")
def vlm():
    return load(tiny_checkpoint("qwen3_vl"), device="cpu", precision="fp32")


def images(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(256, size=(2, 3, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((96, 64)).save(folder / name)


def captions(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes().decode() for file in folder.rglob("*.[tT][xX][tT]")}


def answer(vlm, **media):
    return next(vlm.generate([replace(QUESTION, **media)])).text.strip()


def failures(report):
    return {failure["file"]: failure["reason"] for failure in report["failed"]}


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_a_folder_of_five_with_one_corrupt_and_one_captioned(vlm, tmp_path, decoder, caplog):
    new = ["IMG 1.JPG", "été.v2.webp", "猫.png"]
    images(tmp_path, *new, "done.png", "sub/deeper.png", ".hidden.png")
    (tmp_path / "bad.jpg").write_bytes(b"<html>")
    (tmp_path / "done.txt").write_text("mine")
    (tmp_path / "raw.CR2").touch()
    before, seen = set(os.listdir(tmp_path)), []
    report = caption_folder(Vlm(vlm.weights, decoder=decoder), tmp_path, QUESTION, progress=lambda *n: seen.append(n))
    expected = {f"{Path(name).stem}.txt": answer(vlm, images=[tmp_path / name]) for name in new}
    assert len(set(expected.values())) == 3
    assert captions(tmp_path) == expected | {"done.txt": "mine"}
    assert set(os.listdir(tmp_path)) - before == {*expected, ".fovea"}
    assert (report["written"], report["skipped"], list(failures(report))) == (3, 1, ["bad.jpg"])
    assert (report["cut"], report["ignored"]) == (new, {".cr2": 1})
    assert report["decoder"] == {"auto": "fast", "stock": "stock"}[decoder] and "replies" not in report
    assert all(any(word in note for note in report["notes"]) for word in ("bad.jpg", "max_tokens"))
    assert "猫.png" in caplog.text
    assert [numbers[:2] for numbers in seen] == [(done, 4) for done in (1, 2, 3, 4)]
    assert seen[0][2] > seen[-1][2] == 0


@pytest.mark.parametrize("count", [9, pytest.param(501, marks=pytest.mark.full)])
def test_a_run_cancelled_before_the_last_image_resumes_and_picks_up_new_files(vlm, tmp_path, count):
    cancelled = threading.Event()

    def cancel(done, total, _):
        if done == total - 1:
            cancelled.set()
            raise Cancel

    def hold_the_last(index, _):  # or it would be written together with those before it
        assert index < count - 1 or cancelled.wait(60)

    question = replace(QUESTION, max_tokens=3, json_schema={"const": 7})
    images(tmp_path, *(f"{number}.png" for number in range(count)))
    with pytest.raises(Cancel):
        caption_folder(vlm, tmp_path, question, prefix="first", batch_size=4, progress=cancel, watch=hold_the_last)
    assert list(captions(tmp_path).values()) == ["first 7"] * (count - 1)
    images(tmp_path, "new.png")
    report = caption_folder(vlm, tmp_path, question, prefix="second")
    assert (report["written"], report["skipped"], report["cut"]) == (2, count - 1, [])
    assert sorted(captions(tmp_path).values()) == ["first 7"] * (count - 1) + ["second 7"] * 2
    assert caption_folder(vlm, tmp_path, question)["skipped"] == count + 1


@pytest.mark.parametrize(
    ("prefix", "suffix", "expected"),
    [
        ("ohwx", "été", "ohwx {} été"),
        ("猫, ", ", photo", "猫, {}, photo"),
        ("\ufeffa\r\n", "\nb", "a\n{}\nb"),
        ("", "。", "{}。"),
    ],
)
def test_trigger_words(vlm, tmp_path, prefix, suffix, expected):
    images(tmp_path, "a.png")
    caption_folder(vlm, tmp_path, QUESTION, prefix=prefix, suffix=suffix)
    assert captions(tmp_path) == {"a.txt": expected.format(answer(vlm, images=[tmp_path / "a.png"]))}


def test_videos_and_subfolders_are_captioned_but_links_lead_nowhere(vlm, tmp_path):
    folder = tmp_path / "set"
    images(tmp_path, "set/10_cat/a.png", "set/.thumbnails/a.png", "outside/a.png")
    (folder / "link").symlink_to(tmp_path / "outside")
    clip = film(folder / "clip.MP4", range(8))
    report = caption_folder(vlm, folder, QUESTION, recursive=True)
    assert set(captions(tmp_path)) == {"set/10_cat/a.txt", "set/clip.txt"}
    assert captions(folder)["clip.txt"] == answer(vlm, video=clip)
    assert "Links to other folders, not followed: link." in report["notes"]


def test_captions_are_replaced_only_when_asked(vlm, tmp_path):
    folder = tmp_path / "set"
    images(folder, "a.png", "empty.png", "linked.png")
    (folder / "a.TXT").write_text("mine")
    (folder / "empty.txt").write_bytes(b"\r\n")
    (tmp_path / "diary.txt").write_text("private")
    (folder / "linked.txt").symlink_to(tmp_path / "diary.txt")
    before = captions(folder)
    report = caption_folder(vlm, folder, QUESTION)
    assert captions(folder) == before and any("empty.txt" in note for note in report["notes"])
    assert caption_folder(vlm, folder, QUESTION, existing="overwrite", prefix="new")["written"] == 3
    assert {name: text[:3] for name, text in captions(folder).items()} == dict.fromkeys(before, "new")
    assert (tmp_path / "diary.txt").read_text() == "private"


def test_a_caption_typed_during_the_run_is_kept(vlm, tmp_path):
    images(tmp_path, "a.png")
    report = caption_folder(vlm, tmp_path, QUESTION, watch=lambda *_: (tmp_path / "a.txt").write_text("mine"))
    assert (captions(tmp_path), report["written"], report["skipped"]) == ({"a.txt": "mine"}, 0, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("good_writes", [0, 1])  # the backup fails, or the caption
def test_a_full_disk_stops_the_run_at_once_and_keeps_the_old_caption_whole(
    vlm, tmp_path, monkeypatch, code, good_writes
):
    refused, writes, asked = threading.Event(), iter(range(good_writes)), set()

    def fsync(_):
        if next(writes, None) is None:
            refused.set()
            raise OSError(code, os.strerror(code))

    def watch(index, _):
        asked.add(index)
        if index == 2:  # however slow the writer's thread is to start
            assert refused.wait(60)

    names = [f"{number:02}.png" for number in range(30)]
    images(tmp_path, *names)
    (tmp_path / "00.txt").write_text("mine")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(FoveaError, match=f"{os.strerror(code)}. Make room"):
        caption_folder(vlm, tmp_path, QUESTION, existing="overwrite", batch_size=1, watch=watch)
    assert len(asked) < 15
    assert (set(os.listdir(tmp_path)), captions(tmp_path)) == ({*names, "00.txt", ".fovea"}, {"00.txt": "mine"})
    monkeypatch.undo()
    assert len(Survey(tmp_path, QUESTION, Options(existing="overwrite"), vlm.weights.name).pending) == 30


def test_the_model_goes_on_while_the_disk_is_busy(vlm, tmp_path, monkeypatch):
    all_answered, waits = threading.Event(), []

    def watch(index, answer):
        if index == 3 and answer and answer.finish_reason:
            all_answered.set()

    images(tmp_path, *(f"{number}.png" for number in range(4)))
    monkeypatch.setattr(os, "fsync", lambda _: waits.append(all(waits) and all_answered.wait(60)))
    assert caption_folder(vlm, tmp_path, QUESTION, batch_size=1, watch=watch)["written"] == 4
    assert waits and all(waits)


def test_a_cancel_keeps_the_answers_that_had_ended(vlm, tmp_path):
    def cancel(index, _):
        if index == 3:
            raise Cancel

    images(tmp_path, *(f"{number}.png" for number in range(5)))
    with pytest.raises(Cancel):
        caption_folder(Vlm(vlm.weights, decoder="stock"), tmp_path, QUESTION, watch=cancel)
    assert sorted(captions(tmp_path)) == ["0.txt", "1.txt", "2.txt"]


def test_the_model_is_asked_with_each_files_own_words(vlm, tmp_path):
    images(tmp_path, "Mika/a.png")
    (tmp_path / "Mika" / "a.txt").write_text("1girl, hat")
    question = replace(QUESTION, prompt="Tags: {old_caption}.", instructions="Call her {folder_name}.")
    caption_folder(vlm, tmp_path, question, existing="overwrite", recursive=True, line_breaks="keep")
    media = {"images": [tmp_path / "Mika" / "a.png"]}
    expected = answer(vlm, prompt="Tags: 1girl, hat.", instructions="Call her Mika.", **media)
    assert captions(tmp_path) == {"Mika/a.txt": expected}
    assert expected != answer(vlm, prompt=question.prompt, instructions=question.instructions, **media)


def test_a_folder_that_version_1_captioned_resumes_untouched(vlm, tmp_path):
    """Version 1 left UTF-8 text without a last line break, no .fovea, and after a kill perhaps one draft."""
    images(tmp_path, "a.png", "b.png")
    left = {"a.txt": "ohwx, été\n\nsecond line".encode(), "b.txt": b"a cup", ".0123456789ab.tmp": b"half"}
    for name, content in left.items():
        (tmp_path / name).write_bytes(content)

    def state():
        return {name: ((tmp_path / name).read_bytes(), (tmp_path / name).stat().st_mtime_ns) for name in left}

    before = state()
    report = caption_folder(vlm, tmp_path, QUESTION)
    assert (report["written"], report["skipped"], report["backup"]) == (0, 2, None)
    assert not (tmp_path / ".fovea").exists()
    shutil.copy(tmp_path / "a.png", tmp_path / "c.png")
    assert caption_folder(vlm, tmp_path, QUESTION)["written"] == 1 and state() == before
    history = History(dataset_files.Dataset(tmp_path))
    assert history.restore(history.last()).removed == 1 and state() == before


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no control characters in a name")
def test_control_characters_in_a_name_reach_neither_the_log_nor_the_notes(vlm, tmp_path, caplog):
    images(tmp_path, "a\x1b[2J\nb.png")
    report = caption_folder(vlm, tmp_path, QUESTION)
    assert report["cut"] == ["a\x1b[2J\nb.png"]
    for text in (caplog.text, " ".join(report["notes"])):
        assert "a\\u001b[2J\\u000ab.png" in text and "\x1b" not in text


def test_files_of_one_name_never_take_each_others_caption(vlm, tmp_path):
    images(tmp_path, "a.png", "a.webp")
    (tmp_path / "a.mov").touch()
    first = {"a.txt": answer(vlm, images=[tmp_path / "a.png"])}
    reasons = failures(caption_folder(vlm, tmp_path, QUESTION))
    assert reasons == dict.fromkeys(["a.mov", "a.webp"], "It would share a.txt with a.png. Rename one of them.")
    images(tmp_path, "b.png", "a.jpg")
    assert len(caption_folder(vlm, tmp_path, QUESTION, existing="overwrite")["failed"]) == 4
    assert captions(tmp_path)["a.txt"] == first["a.txt"]


@pytest.mark.parametrize("stems", [("A", "a"), (unicodedata.normalize("NFD", "é"), "é")])
def test_look_alike_names_share_a_caption_only_where_the_disk_confuses_them(tmp_path, monkeypatch, stems):
    one, other = stems
    images(tmp_path, f"{one}.jpg", f"{other}.png")
    if (tmp_path / f"{one}.png").exists():
        pytest.skip("this disk confuses them")
    assert [job.caption for job in Survey(tmp_path, QUESTION, Options(), "").pending] == [f"{one}.txt", f"{other}.txt"]
    listing = [(tmp_path, sorted(os.listdir(tmp_path)))]
    (tmp_path / f"{one}.png").symlink_to(f"{other}.png")  # as on Windows and macOS: unlisted, but it opens
    monkeypatch.setattr(dataset_files, "walk", lambda *_: listing)
    found = Survey(tmp_path, QUESTION, Options(), "")
    assert (len(found.pending), list(found.failed)) == (1, [f"{other}.png"])


def test_reasoning_that_never_reaches_an_answer_writes_nothing(tmp_path):
    images(tmp_path, "a.png")
    thinker = load(tiny_checkpoint("qwen3_5"), device="cpu", precision="fp32")
    report = caption_folder(thinker, tmp_path, replace(QUESTION, thinking="on"), prefix="ohwx")
    assert "before the answer began" in failures(report)["a.png"] and not captions(tmp_path)


def test_nan_writes_no_caption(vlm, tmp_path):
    images(tmp_path, "a.png")
    with vlm.weights.model.model.visual.merger.register_forward_hook(lambda _, __, out: out * np.nan):
        report = caption_folder(vlm, tmp_path, QUESTION)
    assert "vision encoder" in failures(report)["a.png"] and not captions(tmp_path)


def test_a_fault_of_the_whole_job_is_raised_once(vlm, tmp_path):
    images(tmp_path, "sub/a.png")
    with pytest.raises(FoveaError, match="no folder"):
        caption_folder(vlm, tmp_path / "typo", QUESTION)
    with pytest.raises(FoveaError, match="Turn on recursive"):
        caption_folder(vlm, tmp_path, QUESTION)
    with pytest.raises(FoveaError, match="skip, overwrite, append, prepend"):
        caption_folder(vlm, tmp_path / "sub", QUESTION, existing="merge")
    with pytest.raises(FoveaError, match="schema"):
        caption_folder(vlm, tmp_path / "sub", replace(QUESTION, json_schema="{"))
    with pytest.raises(FoveaError, match="half of a character"):
        caption_folder(vlm, tmp_path / "sub", QUESTION, prefix="\ud83d")
    with pytest.raises(FoveaError, match="only text"):
        caption_folder(load(tiny_checkpoint("qwen3"), device="cpu"), tmp_path / "sub", QUESTION)
    assert not captions(tmp_path)


@pytest.mark.full
def test_memory_does_not_grow_with_the_images_done(vlm, tmp_path):
    images(tmp_path, *(f"{number}.png" for number in range(120)))
    held = []
    tracemalloc.start()
    try:
        caption_folder(
            vlm, tmp_path, QUESTION, batch_size=4, progress=lambda *_: held.append(tracemalloc.get_traced_memory()[0])
        )
    finally:
        tracemalloc.stop()
    assert (min(held[80:100]) - min(held[20:40])) / 60 < 96 * 64  # a third of one image's bytes
