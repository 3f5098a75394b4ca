"""Nothing is lost, and nothing is done twice. The answers are given, so no model runs."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

from fovea_vlm.engine.tasks.dataset_commit import commit
from fovea_vlm.engine.tasks.dataset_files import Dataset
from fovea_vlm.engine.tasks.dataset_history import History
from fovea_vlm.engine.tasks.dataset_marks import Marks
from fovea_vlm.engine.tasks.dataset_store import Store
from fovea_vlm.engine.tasks.dataset_survey import Survey
from fovea_vlm.errors import FoveaError
from workbench.captioner import finish, reply, surveyed
from workbench.pack import ROOT

MODES = "skip", "overwrite", "append", "prepend"


def fill(folder, count, without=()):
    for number in range(count):
        (folder / f"{number}.png").touch()
        if number not in without:
            (folder / f"{number}.txt").write_bytes(f"\ufeffold {number} é\r\n".encode())
    return contents(folder)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.suffix != ".png"}


def texts(folder):
    return [content.decode("utf-8-sig").strip() for _, content in sorted(contents(folder).items())]


def restore(folder):
    history = History(Dataset(folder))
    return history.restore(history.last())


def start(folder, die_at=-1, **options):
    command = [sys.executable, "-m", "workbench.captioner", folder, str(die_at), json.dumps(options)]
    return subprocess.Popen(command, cwd=ROOT / "tools", stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def stop_after(survey, count, text="new"):
    for job in survey.pending[:count]:
        commit(survey, [(job, reply(text))])


@pytest.mark.parametrize("existing", MODES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
def test_a_run_killed_at_random_points_does_each_file_once_and_can_be_undone(tmp_path, existing, seed):
    chance = random.Random(f"{existing}{seed}")
    before, first_texts, kills = fill(tmp_path, 12, without=range(0, 12, 2)), {}, 0
    while True:
        process = start(tmp_path, chance.randrange(24), existing=existing)
        process.communicate()
        now = {name: text for name, text in contents(tmp_path).items() if name.endswith(".txt")}
        assert first_texts.items() <= now.items()  # a second answer would hold another process's number
        first_texts = {name: text for name, text in now.items() if text != before.get(name)}
        if not process.returncode:
            break
        kills += 1
        assert kills < 100
    assert kills and sorted(contents(tmp_path)) == sorted(f"{number}.txt" for number in range(12))
    for number in range(12):
        old, new = f"old {number} é", r"new\d+"
        expected = {"skip": f"\ufeff{old}\r\n", "overwrite": new, "append": f"{old}, {new}", "prepend": f"{new}, {old}"}
        assert re.fullmatch(expected[existing] if number % 2 else new, now[f"{number}.txt"].decode())
    restore(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("existing", MODES)
def test_three_processes_on_one_folder_do_each_file_once(tmp_path, existing):
    before = fill(tmp_path, 40, without=range(20))
    processes = [start(tmp_path, existing=existing) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    written = [json.loads(process.stdout.read())["written"] for process in processes]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sum(written) == sum(text.count("new") for text in texts(tmp_path)) == (20 if existing == "skip" else 40)
    restore(tmp_path)
    assert contents(tmp_path) == before


def test_in_a_group_each_caption_is_checked_just_before_it_is_written_and_marked_just_after(tmp_path, monkeypatch):
    fill(tmp_path, 4)
    survey, write, marked = surveyed(tmp_path, existing="overwrite"), Store.write_whole, []

    def write_beside_an_editor(store, path, content):
        marked.append([job.file for job in survey.pending if Marks(survey.dataset).has(job.file, "truncated")])
        (tmp_path / "1.txt").write_text("mine")
        write(store, path, content)

    monkeypatch.setattr(Store, "write_whole", write_beside_an_editor)
    replies = reply("new", truncated=True), reply("new", truncated=True), FoveaError("unreadable"), reply("new")
    outcomes = commit(survey, zip(survey.pending, replies, strict=True))
    assert [each.state for each in outcomes] == ["written", "changed_meanwhile", "failed", "written"]
    assert texts(tmp_path) == ["new", "mine", "old 2 é", "new"]
    assert marked == [[], ["0.png"]] and Marks(survey.dataset).has("2.png", "failed")
    assert restore(tmp_path).changed_since == ["1.txt"]


def test_two_runs_with_other_settings_never_write_over_each_other(tmp_path):
    before = fill(tmp_path, 2)
    one, other = surveyed(tmp_path, "One", existing="append"), surveyed(tmp_path, "Other", existing="append")
    stop_after(one, 1, "one")
    assert "changed their captions meanwhile: 0.png" in finish(other, "other")["notes"][0]
    finish(surveyed(tmp_path, "Other", existing="append"), "other")
    assert texts(tmp_path) == ["old 0 é, one, other", "old 1 é, other"]
    for _ in range(3):
        restore(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "left"),
    [({}, 2), ({"batch_size": 3, "limit": 9}, 2), ({"prompt": "Another"}, 3), ({"prefix": "ohwx"}, 3)],
)
def test_changed_settings_start_a_new_run(tmp_path, change, left):
    fill(tmp_path, 3)
    stop_after(surveyed(tmp_path, existing="overwrite"), 1)
    assert len(surveyed(tmp_path, existing="overwrite", **change).pending) == left


def test_another_model_starts_a_new_run(tmp_path):
    fill(tmp_path, 3)
    stopped = surveyed(tmp_path, existing="overwrite")
    stop_after(stopped, 1)
    left = [len(Survey(tmp_path, stopped.template, stopped.options, name).pending) for name in ("model", "another")]
    assert left == [2, 3]


def test_a_finished_overwrite_starts_again_but_the_same_text_is_never_added_twice(tmp_path):
    fill(tmp_path, 2)
    assert [finish(surveyed(tmp_path, existing="overwrite"), "a")["written"] for _ in range(2)] == [2, 2]
    finish(surveyed(tmp_path, existing="append", pattern="0.*"), "b")
    assert [finish(surveyed(tmp_path, existing="append"), "b")["written"] for _ in range(2)] == [1, 0]
    assert texts(tmp_path) == ["a, b"] * 2
    finish(surveyed(tmp_path, existing="overwrite"), "c")
    assert len(surveyed(tmp_path, existing="append").pending) == 2  # its text is gone
    restore(tmp_path)
    assert not surveyed(tmp_path, existing="append").pending  # and back


def test_a_stopped_run_redoes_what_another_overwrote_but_not_what_a_person_edited(tmp_path):
    fill(tmp_path, 3)
    stop_after(surveyed(tmp_path, existing="overwrite"), 2)
    finish(surveyed(tmp_path, "Another", existing="overwrite", limit=1), "other")
    (tmp_path / "1.txt").write_text("mine")
    finish(surveyed(tmp_path, existing="overwrite"))
    assert texts(tmp_path) == ["new", "mine", "new"]


def test_a_trial_on_a_few_files_is_the_start_of_the_whole_run(tmp_path):
    before = fill(tmp_path, 5)
    report = finish(surveyed(tmp_path, existing="overwrite", limit=2), "trial")
    assert (report["written"], report["remaining"]) == (2, 3) and "later run: 3" in report["notes"][0]
    assert finish(surveyed(tmp_path, existing="overwrite"))["skipped"] == 2
    assert texts(tmp_path) == ["trial"] * 2 + ["new"] * 3
    restore(tmp_path)
    assert contents(tmp_path) == before


def test_restore_goes_back_run_by_run_to_the_very_bytes_and_spares_later_edits(tmp_path):
    fill(tmp_path, 4, without=[3])
    (tmp_path / "1.txt").write_bytes("été".encode("utf-16"))
    before = contents(tmp_path)
    backup = finish(surveyed(tmp_path, existing="overwrite"), "first")["backup"]
    finish(surveyed(tmp_path, "Again", existing="overwrite"), "second")
    (tmp_path / "2.txt").write_text("mine")
    assert restore(tmp_path).changed_since == ["2.txt"] and texts(tmp_path) == ["first", "first", "mine", "first"]
    assert str(restore(tmp_path)) == "2 restored, 1 removed, 1 left as edited since, 0 failed"
    assert contents(tmp_path) == before | {"2.txt": b"mine"}
    with pytest.raises(FoveaError, match="nothing to undo"):
        restore(tmp_path)
    with open(backup, encoding="utf-8") as log:
        header, *lines = map(json.loads, log)
    assert header == {"format": 1} and {"first", "second", "\ufeffold 2 é\r\n"} <= {line.get("old") for line in lines}


def test_the_old_text_and_then_the_new_are_on_the_disk_before_the_rename(tmp_path, monkeypatch):
    fill(tmp_path, 1)
    events, rename = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append((os.fstat(file).st_ino, os.fstat(file).st_size)))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append(rename(*paths)))
    stop_after(surveyed(tmp_path, existing="overwrite"), 1)
    files = (tmp_path / ".fovea" / "history.jsonl").stat(), (tmp_path / "0.txt").stat()
    assert events == [*((file.st_ino, file.st_size) for file in files), None]


def test_a_caption_that_is_locked_fails_alone(tmp_path, monkeypatch):
    def replace(draft, path, replace=os.replace):
        if path.name == "0.txt":
            raise PermissionError(13, "Access is denied")
        replace(draft, path)

    fill(tmp_path, 2)
    monkeypatch.setattr(os, "replace", replace)
    assert "Access is denied" in finish(surveyed(tmp_path, existing="append"))["failed"][0]["reason"]
    monkeypatch.undo()
    assert finish(surveyed(tmp_path, existing="append"))["written"] == 1
    assert texts(tmp_path) == ["old 0 é, new", "old 1 é, new"]


def test_a_read_only_folder_is_refused_first(tmp_path, monkeypatch):
    fill(tmp_path, 2)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert surveyed(tmp_path).skipped == 2
    with pytest.raises(FoveaError, match="read-only"):
        surveyed(tmp_path, existing="overwrite")


def test_a_torn_line_is_passed_over_and_a_newer_format_refused(tmp_path):
    before, log = fill(tmp_path, 2), tmp_path / ".fovea" / "history.jsonl"
    stop_after(surveyed(tmp_path, existing="append"), 1)
    log.write_bytes(log.read_bytes() + '{"run": "append-é'.encode()[:-1])
    assert finish(surveyed(tmp_path, existing="append"))["written"] == 1
    restore(tmp_path)
    assert contents(tmp_path) == before
    log.write_text('{"format": 2}\n')
    with pytest.raises(FoveaError, match="newer Fovea"):
        surveyed(tmp_path, existing="overwrite")


def test_a_history_that_came_with_a_dataset_writes_only_its_captions(tmp_path):
    folder = tmp_path / "set"
    (folder / ".fovea").mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path)
    names = ["../a.txt", str(tmp_path / "b.txt"), "link/c.txt", "start.py", ".fovea/d.txt", "e\0.txt"]
    lines = [{"run": "skip-1", "caption": name, "old": "text", "new": "", "time": ""} for name in names]
    (folder / ".fovea" / "history.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert len(restore(folder).failed) == len(names)
    assert (os.listdir(tmp_path), sorted(os.listdir(folder))) == (["set"], [".fovea", "link"])
    (tmp_path / "a.png").touch()
    (tmp_path / ".fovea").symlink_to(folder)
    with pytest.raises(FoveaError, match="behind a link"):
        surveyed(tmp_path)
