import pytest

from fovea_vlm.engine.tasks.dataset_files import Dataset
from fovea_vlm.engine.tasks.dataset_history import ChangedMeanwhile, History
from fovea_vlm.engine.tasks.dataset_review import PAGE_SIZE, Replacement, Review
from fovea_vlm.errors import FoveaError
from workbench.captioner import finish, reply, surveyed


def fill(folder, **captions):
    for stem, text in captions.items():
        (folder / f"{stem}.png").touch()
        if text is not None:
            (folder / f"{stem}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())


def review(folder):
    return Review(Dataset(folder))


def shown(folder, show="all", search=""):
    return [card["file"] for card in review(folder).page(0, show, search)["files"]]


def undo(folder):
    history = History(Dataset(folder))
    history.restore(history.last())


def test_a_page_reads_only_its_own_captions(tmp_path, monkeypatch):
    fill(tmp_path, **{f"{number:03}": "text" for number in range(100)}, last=None)
    read = []
    monkeypatch.setattr(Dataset, "read", lambda _, caption: read.append(caption))
    page = review(tmp_path).page(1)
    assert read == [f"{number:03}.txt" for number in range(PAGE_SIZE, 2 * PAGE_SIZE)]
    assert (page["total"], page["missing"], page["pages"]) == (101, 1, 5)
    assert review(tmp_path).page(99)["files"][-1]["file"] == "last.png" and not (tmp_path / ".fovea").exists()


def test_filters_and_search(tmp_path):
    fill(tmp_path, blank="\r\n", cut=None, bad=None, fine="Un CAFÉ", latin="é".encode("cp1252"))
    (tmp_path / "fine.webp").touch()
    finish(surveyed(tmp_path), {"cut.png": reply("a cat on", True), "bad.png": FoveaError("damaged")}.get)
    assert shown(tmp_path, "missing") == ["bad.png", "blank.png"]
    assert shown(tmp_path, "truncated") == shown(tmp_path, search="CUT") == ["cut.png"]
    assert shown(tmp_path, "failed") == ["bad.png", "fine.webp"] and not shown(tmp_path, "redo")
    assert shown(tmp_path, "failed", " café") == ["fine.webp"]
    assert review(tmp_path).card("bad.png")["failed"] == "damaged"
    assert "not UTF-8" in review(tmp_path).card("latin.png")["problem"]

    review(tmp_path).save("cut.png", "a cat on a mat", review(tmp_path).card("cut.png")["version"])
    assert not shown(tmp_path, "truncated")
    undo(tmp_path)
    finish(surveyed(tmp_path))
    assert (shown(tmp_path, "truncated"), shown(tmp_path, "failed")) == (["cut.png"], ["fine.webp"])


def test_a_save_is_refused_over_a_changed_file_and_can_be_undone(tmp_path):
    fill(tmp_path, a="one", b=None)
    seen = {card["file"]: card["version"] for card in review(tmp_path).page()["files"]}
    fill(tmp_path, a="two", b="new")
    for file, version in seen.items():
        with pytest.raises(ChangedMeanwhile):
            review(tmp_path).save(file, "mine", version)
    saved = review(tmp_path).save("a.png", " été\r\n", review(tmp_path).card("a.png")["version"])
    assert (tmp_path / "a.txt").read_bytes() == "été".encode()
    review(tmp_path).save("a.png", "", saved["version"])
    assert not (tmp_path / "a.txt").exists()
    undo(tmp_path)
    undo(tmp_path)
    assert (tmp_path / "a.txt").read_text() == "two"


def test_marked_files_are_captioned_again_once(tmp_path):
    fill(tmp_path, a="same", b="bad one", c="bad two", d="bad, then mended", e="good")
    review(tmp_path).mark("a.png", True)
    assert review(tmp_path).mark_matches("all", "bad", True) == {"marked": 3}
    review(tmp_path).mark("c.png", False)
    fill(tmp_path, d="mended")
    assert shown(tmp_path, "redo") == ["a.png", "b.png"]
    report = finish(surveyed(tmp_path), "same")
    assert report["written"] == 2 and "same result (change the seed" in report["notes"][0]
    assert not shown(tmp_path, "redo") and not surveyed(tmp_path).pending


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (Replacement("man", "\\1 $&"), "\\1 $&, wo\\1 $&, (a), \\1 $&"),
        (Replacement("man", "ohwx", whole_words=True), "ohwx, woman, (a), ohwx"),
        (Replacement("man", "ohwx", match_case=True, whole_words=True), "Man, woman, (a), ohwx"),
        (Replacement("(a)", ""), "Man, woman, man"),
        (Replacement("man", "", whole_words=True), "woman, (a)"),
    ],
)
def test_replace_does_what_its_preview_shows(tmp_path, replacement, expected):
    fill(tmp_path, a="Man, woman, (a), man", b="dog", c=b"man \xe9")
    preview = review(tmp_path).preview(replacement)
    assert [example["after"] for example in preview["examples"]] == [expected] and len(preview["unread"]) == 1
    review(tmp_path).mark("a.png", True)
    assert review(tmp_path).replace(replacement, preview["token"]) == {"replaced": 1, "failed": []}
    assert (tmp_path / "a.txt").read_text() == expected and shown(tmp_path, "redo") == ["a.png"]
    undo(tmp_path)
    assert (tmp_path / "a.txt").read_text() == "Man, woman, (a), man"


def test_removed_words_leave_one_space(tmp_path):
    fill(tmp_path, a="ohwx, This is a cat. So is This is", b="This is a dog")
    preview = review(tmp_path).preview(Replacement("This is", ""))
    assert [example["after"].rstrip() for example in preview["examples"]] == ["ohwx, a cat. So is", "a dog"]


def test_a_caption_that_a_replacement_empties_is_missing_again(tmp_path):
    fill(tmp_path, a="I cannot.\n")
    replacement = Replacement("I cannot.", "")
    review(tmp_path).replace(replacement, review(tmp_path).preview(replacement)["token"])
    assert [job.file for job in surveyed(tmp_path).pending] == ["a.png"]


def test_replace_does_nothing_after_a_change_that_its_preview_did_not_show(tmp_path):
    fill(tmp_path, a="cat", b="dog")
    token = review(tmp_path).preview(Replacement("cat", "fox"))["token"]
    fill(tmp_path, b="cat")
    with pytest.raises(FoveaError, match="Preview again"):
        review(tmp_path).replace(Replacement("cat", "fox"), token)
    assert (tmp_path / "a.txt").read_text() == "cat"


def test_the_commonest_words_and_tags_count_captions(tmp_path):
    fill(tmp_path, a="Red hat, the cat, red hat", b="red hat,red.", c=None)
    assert review(tmp_path).commonest("words") == {"captions": 2, "counts": [("hat", 2), ("red", 2), ("cat", 1)]}
    assert review(tmp_path).commonest("tags")["counts"] == [("red hat", 2), ("red", 1), ("the cat", 1)]
