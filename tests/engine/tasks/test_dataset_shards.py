"""Shards split a folder, and together are one run."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from fovea_vlm.cli import main
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.tasks import dataset_export
from fovea_vlm.engine.tasks.dataset_commit import commit
from fovea_vlm.engine.tasks.dataset_shard import Shard
from fovea_vlm.engine.tasks.dataset_survey import Options, Survey
from workbench.captioner import finish, reply
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise


def shard(folder, number, total=3, **options):
    return Survey(folder, Request("Describe it."), Options(**options), "model", shard=Shard(number, total))


def captions(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.txt")}


@pytest.fixture
def folder(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.png").touch()
        (tmp_path / f"{number}.txt").write_text("old")
    return tmp_path


def test_three_shards_equal_a_plain_run(tmp_path):
    plain, split = tmp_path / "plain", tmp_path / "split"
    plain.mkdir()
    for seed in range(15):
        noise(3, 2, seed).resize((96, 64)).save(plain / f"{seed}.png")
    (plain / "bad.jpg").write_text("<html>")
    shutil.copytree(plain, split)
    flags = ["--model", str(tiny_checkpoint("qwen3_vl")), "--device", "cpu", "--precision", "fp32"]
    flags += ["--sampling", "greedy", "--max-tokens", "6", "--max-megapixels", "0.01"]
    assert main(["caption", str(plain), *flags]) == 1
    reports = [tmp_path / f"{number}.json" for number in range(3)]
    statuses = [
        main(["caption", str(split), *flags, "--shard", f"{n}/3", "--report", str(reports[n])]) for n in range(3)
    ]
    assert sorted(statuses) == [0, 0, 1]
    assert captions(split) == captions(plain) and len(set(captions(plain).values())) > 5
    written = [json.loads(file.read_bytes())["written"] for file in reports]
    assert sum(written) == 15 and all(written)
    assert main(["restore", str(split)]) == 0 and not captions(split)


def test_the_split_is_even_and_the_same_in_every_release():
    def number_of(file):
        (number,) = (number for number in range(7) if Shard(number, 7).holds(file))
        return number

    # From `printf a | sha256sum` and so on: the first 16 digits, modulo 7.
    assert [number_of(file) for file in ("a.png", "cats/1.jpg", "猫.webp")] == [4, 5, 1]
    numbers = [number_of(f"{index:06}.jpg") for index in range(7000)]
    assert all(900 < numbers.count(number) < 1100 for number in range(7))
    for names in (("x.jpg", "x.png", "X.MOV"), ("\u00e9.v2.png", "e\u0301.v2.jpg"), ("\udcff.png", "\udcff.jpg")):
        assert len(set(map(number_of, names))) == 1


def test_a_clash_is_reported_by_one_shard(tmp_path):
    for name in ("a.jpg", "a.png"):
        (tmp_path / name).touch()
    found = [([job.file for job in each.pending], list(each.failed)) for each in (shard(tmp_path, n) for n in range(3))]
    assert sorted(found) == [([], []), ([], []), (["a.jpg"], ["a.png"])]


@pytest.mark.parametrize(("existing", "text", "again"), [("overwrite", b"new", 30), ("append", b"old, new", 0)])
def test_a_stopped_shard_resumes_after_the_others_have_ended(folder, existing, text, again):
    stopped = shard(folder, 0, existing=existing)
    for job in stopped.pending[:2]:
        commit(stopped, [(job, reply("new"))])
    for number in (1, 2):
        finish(shard(folder, number, existing=existing))
    assert not shard(folder, 1, existing=existing).pending
    resumed = shard(folder, 0, existing=existing)
    assert resumed.pending == stopped.pending[2:] != []
    finish(resumed)
    assert set(captions(folder).values()) == {text}
    assert sum(len(shard(folder, number, existing=existing).pending) for number in range(3)) == again
    assert main(["restore", str(folder)]) == 0 and set(captions(folder).values()) == {b"old"}


def test_empty_shards_do_not_keep_a_run_open(tmp_path):
    (tmp_path / "a.png").touch()
    for text in ("first", "second"):
        assert sum(finish(shard(tmp_path, number, existing="overwrite"), text)["written"] for number in range(3)) == 1
        assert captions(tmp_path) == {"a.txt": text.encode()}


def test_a_slow_export_does_not_replace_a_later_one(folder, monkeypatch):
    has_read, may_write, captioned = Event(), Event(), dataset_export.captioned

    def slow_at_first(*arguments):
        found = list(captioned(*arguments))
        if not has_read.is_set():
            has_read.set()
            may_write.wait(1)  # in vain, if exports take turns
        return found

    monkeypatch.setattr(dataset_export, "captioned", slow_at_first)
    first, second = (shard(folder, number, 2, existing="overwrite", export="metadata.jsonl") for number in range(2))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(finish, first)
        assert has_read.wait(60)
        finish(second)
        may_write.set()
        slow.result()
    assert [json.loads(line)["text"] for line in (folder / "metadata.jsonl").read_bytes().splitlines()] == ["new"] * 30
