"""Which files a run chooses, and the text that it asks and writes."""

import json
import os
import subprocess
import sys
import unicodedata

import pytest
from PIL import Image

from fovea_vlm.engine.chat.presets import prompt_for
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.tasks.dataset_history import History
from fovea_vlm.engine.tasks.dataset_pace import Pace
from fovea_vlm.engine.tasks.dataset_survey import Options, Survey
from fovea_vlm.errors import FoveaError
from workbench.captioner import finish, surveyed


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def chosen(folder, **options):
    return [job.file for job in surveyed(folder, **options).pending]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.png", ["a [1].PNG", "cats/c.png"]),
        (' "b.*" ', ["b.jpg"]),
        ("a [1].png", ["a [1].PNG"]),
        ("cats\\*.png", ["cats/c.png"]),
        ("cats/", ["cats/c.png", "cats/d.jpg"]),
        ("**/*.jpg", ["b.jpg", "cats/d.jpg"]),
    ],
)
def test_pattern(tmp_path, pattern, expected):
    fill(tmp_path, dict.fromkeys(["a [1].PNG", "b.jpg", "cats/c.png", "cats/d.jpg"], ""))
    assert chosen(tmp_path, pattern=pattern, recursive=True) == expected


@pytest.mark.parametrize("existing", ["skip", "overwrite", "append"])
def test_redo_if_chooses_among_the_captioned_files(tmp_path, existing):
    fill(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png", "d.png"], ""))
    fill(tmp_path, {"a.txt": "I CANNOT help", "b.txt": "fine", "c.txt": unicodedata.normalize("NFD", "un café")})
    assert chosen(tmp_path, existing=existing, redo_if="\ufeff i cannot \r\n\r\ncafé") == ["a.png", "c.png", "d.png"]


@pytest.mark.parametrize(("typed", "name"), [("caption", "a.caption"), (" *.TAGS", "a.tags"), (".wd.txt", "a.wd.txt")])
def test_extension(tmp_path, typed, name):
    fill(tmp_path, {"a.png": "", "a.txt": "mine"})
    assert finish(surveyed(tmp_path, extension=typed))["ignored"] == {}
    assert ((tmp_path / name).read_text(), (tmp_path / "a.txt").read_text()) == ("new", "mine")
    assert not chosen(tmp_path, extension=typed)


@pytest.mark.parametrize("typed", [".png", ".py", ".bat", "/../a.txt", ".txt\0", ".txt:stream", ".jsonl"])
def test_an_extension_that_is_no_captions_is_refused(tmp_path, typed):
    with pytest.raises(FoveaError, match="must end in"):
        surveyed(tmp_path, extension=typed)


def test_all_that_is_left_out_is_listed(tmp_path):
    folders = [f"sub{number}" for number in range(5)]
    names = ["a.png", "a-masklabel.png", "a-condlabel.png", "b.CR2", "c.cr2", "d.nef", "LICENSE"]
    fill(tmp_path, dict.fromkeys([*names, *(f"{folder}/a.png" for folder in folders)], ""))
    report = finish(surveyed(tmp_path))
    assert (report["written"], report["subfolders"], report["ignored"]["-masklabel.png"]) == (1, folders, 1)
    assert report["notes"] == [
        "Subfolders, left out (turn on recursive for them): sub0, sub1, sub2, sub3, sub4.",
        "OneTrainer's masks, left out: 1 -condlabel.png, 1 -masklabel.png.",
        "Other files, left out: 1 without an extension, 2 .cr2, 1 .nef.",
    ]


def test_links_are_followed_only_into_the_allowed_folders(tmp_path):
    fill(tmp_path, dict.fromkeys(["private/x.png", "private/x.txt", "input/x.png", "input/set/c.png"], "secret"))
    folder = tmp_path / "input" / "set"
    for name, target in {"a.png": "private/x.png", "b.png": "input/x.png", "c.txt": "private/x.txt"}.items():
        (folder / name).symlink_to(tmp_path / target)
    assert chosen(folder, existing="append") == ["a.png", "b.png", "c.png"]
    report = finish(surveyed(folder, existing="append", allowed=[tmp_path / "input"]))
    assert [(each["file"], "link out" in each["reason"]) for each in report["failed"]] == [
        ("a.png", True),
        ("c.png", True),
    ]
    assert report["written"] == 1 and "secret" not in (folder / ".fovea" / "history.jsonl").read_text()


def test_placeholders_are_filled_once_and_other_braces_stay(tmp_path):
    fill(tmp_path, {"Mika/{old_caption}.v2.png": "", "Mika/{old_caption}.v2.txt": "\ufeff{folder_name}, \\1\r\n"})
    typed, filled = '{file_name}|{folder_name}|{old_caption}|{"a": {b}}', "{old_caption}.v2|Mika|{folder_name}, \\1|"
    filled += '{"a": {b}}'
    template = Request(typed, instructions=typed, start_with=typed, banned_phrases=[typed])
    survey = Survey(tmp_path / "Mika", template, Options(prefix=typed, suffix=typed, existing="overwrite"), "")
    asked = survey.request(survey.pending[0])
    assert {asked.prompt, asked.instructions, asked.start_with, *asked.banned_phrases} == {filled}
    finish(survey)
    assert (tmp_path / "Mika" / "{old_caption}.v2.txt").read_text() == f"{filled} new {filled}"


@pytest.mark.parametrize(
    ("old", "options", "expected"),
    [
        ("cat, hat\n", {"existing": "append"}, "cat, hat, A cat."),
        ("cat, hat", {"existing": "prepend"}, "A cat. cat, hat"),
        ('It says "Hi."', {"existing": "append"}, 'It says "Hi." A cat.'),
        ("cat", {"existing": "append", "line_breaks": "keep"}, "cat\nA cat."),
        ("cat", {"existing": "append", "prefix": "ohwx,", "suffix": "end"}, "ohwx, cat, A cat. end"),
        ("ohwx, cat, end", {"existing": "append", "prefix": "ohwx", "suffix": "end"}, "ohwx, cat, A cat. end"),
        ("ohwx, cat", {"existing": "prepend", "prefix": "ohwx,"}, "ohwx, A cat. cat"),
        ("ohwx, cat", {"existing": "prepend", "prefix": "ohwx"}, "ohwx A cat. cat"),
        ("ohwx", {"existing": "append", "prefix": "ohwx"}, "ohwx A cat."),
        ("category", {"existing": "append", "prefix": "cat"}, "cat category, A cat."),
        (" \r\n", {"existing": "prepend"}, "A cat."),
    ],
)
def test_append_and_prepend(tmp_path, old, options, expected):
    fill(tmp_path, {"a.png": "", "a.txt": old})
    finish(surveyed(tmp_path, **options), "A cat.")
    assert (tmp_path / "a.txt").read_bytes().decode() == expected


def test_nothing_is_added_to_a_caption_that_is_not_utf_8(tmp_path):
    fill(tmp_path, {"a.png": "", "a.txt": "été".encode("cp1252")})
    assert "Save it with the encoding UTF-8" in finish(surveyed(tmp_path, existing="append"))["failed"][0]["reason"]
    assert (tmp_path / "a.txt").read_bytes() == "été".encode("cp1252")


@pytest.mark.parametrize(
    ("question", "line_breaks", "joined"),
    [
        (Request("Describe it."), "auto", True),
        (Request("Describe it."), "keep", False),
        (Request(prompt_for("ocr", "", None)), "auto", False),
        (Request(prompt_for("ocr", "", None)), "join", True),
        (Request("Describe it.", json_schema="{}"), "auto", False),
    ],
)
def test_line_breaks(tmp_path, question, line_breaks, joined):
    answer = "A cat.\r\n\r\nTags:\n- red hat\n- sofa\u2028day"
    fill(tmp_path, {"a.png": ""})
    finish(Survey(tmp_path, question, Options(line_breaks=line_breaks), ""), answer)
    assert (tmp_path / "a.txt").read_bytes().decode() == ("A cat. Tags: red hat, sofa, day" if joined else answer)


def test_json_on_one_line_is_still_json(tmp_path):
    document = {"tags": ["a", "b"], "count": 2, "more": {"a": [], "b": None}}
    fill(tmp_path, {"a.png": ""})
    finish(surveyed(tmp_path, line_breaks="join"), json.dumps(document, indent=2))
    text = (tmp_path / "a.txt").read_text()
    assert json.loads(text) == document and "\n" not in text


def test_hugging_face_datasets_loads_the_export(tmp_path):
    folder = tmp_path / "set"
    fill(folder, {"old.txt": '\ufeffmine, "été"\r\nsecond', "sub/clip.mp4": "", "raw.cr2": ""})
    for width, name in enumerate(["old.png", "sub/猫 1.jpg", "unlisted.png", "old-masklabel.png"], 1):
        Image.new("RGB", (width, 1)).save(folder / name)
    report = finish(surveyed(folder, recursive=True, pattern="sub/*", export="metadata.jsonl"))
    assert "cannot mix videos with images: sub/clip.mp4" in report["notes"][0]
    load = """
import datasets, json
rows = datasets.load_dataset("imagefolder", data_dir="set", split="train")
print(json.dumps({row["image"].width: row["text"] for row in rows}))
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache"), "USE_TORCH": "0"}
    rows = subprocess.check_output([sys.executable, "-c", load], cwd=tmp_path, env=offline)
    assert json.loads(rows) == {"1": 'mine, "été"\nsecond', "2": "new"}


def test_an_export_alone_says_so_and_an_undo_says_that_it_is_out_of_date(tmp_path):
    fill(tmp_path, {"a.png": ""})
    finish(surveyed(tmp_path))
    survey = surveyed(tmp_path, export="metadata.jsonl")
    assert "metadata.jsonl is up to date" in finish(survey)["notes"][0]
    history = History(survey.dataset)
    assert "metadata.jsonl is out of date" in str(history.restore(history.last()))


def test_an_export_keeps_the_earlier_file_and_its_other_columns(tmp_path):
    earlier = b'{"file_name": "a.png", "text": "theirs", "score": 7}\r\n\r\n'
    fill(tmp_path, {"a.png": "", "metadata.jsonl": earlier})
    finish(surveyed(tmp_path, export="metadata.jsonl"))
    assert json.loads((tmp_path / "metadata.jsonl").read_bytes()) == {"file_name": "a.png", "text": "new", "score": 7}
    assert [file.read_bytes() for file in tmp_path.glob(".fovea/metadata-*")] == [earlier]
    fill(tmp_path, {"metadata.jsonl": "notes"})
    with pytest.raises(FoveaError, match="of another kind"):
        finish(surveyed(tmp_path, export="metadata.jsonl"))
    assert (tmp_path / "metadata.jsonl").read_text() == "notes"


def test_the_estimate_is_near_from_the_first_caption_of_a_batched_run():
    """A made-up GPU: 30 s to compile, 0.05 s to read an image, and 0.01 s a step for 64 answers of 90 to 110 tokens."""
    now, waiting, running, estimates = 30.0, list(range(640)), {}, []
    pace = Pace(len(waiting), 512, lambda: now)
    while waiting or running:
        while waiting and len(running) < 64:
            now += 0.05
            running[index := waiting.pop()] = 1
            pace.token(index, 1)
        now += 0.01
        for index in list(running):
            running[index] += 1
            pace.token(index, running[index])
            if running[index] == 90 + index % 21:
                assert pace.is_upper_bound == (not estimates)
                del running[index]
                pace.end(index)
                estimates.append((now, pace.seconds_left()))
    assert all(abs(left - (now - then)) < 0.05 * (now - 30) for then, left in estimates)
    assert estimates[-1][1] == 0
