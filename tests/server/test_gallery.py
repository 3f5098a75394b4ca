"""The gallery's routes, and the gallery and the folder node in the real frontend."""

import json
import shutil
import sys
import urllib.request
from io import BytesIO
from urllib.parse import urlencode

import pytest
from PIL import Image

from workbench.environment import overlay
from workbench.hosting import PACK_FOLDER
from workbench.server import Refused

browser = pytest.importorskip("workbench.browser")
expect = browser.expect
pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]
MARKUP = '<img src=x onerror="window.broken=1"> & <b>'


@pytest.fixture
def folder(server, tmp_path):
    """26 images, and so two pages. The last has no caption."""
    folder = server.home / "output" / tmp_path.name
    folder.mkdir(parents=True)
    for number in range(26):
        shutil.copy(server.home / "input" / "example.png", folder / f"{number:02}.png")
        if number < 25:
            (folder / f"{number:02}.txt").write_text(f"a cat, photo {number}")
    return folder


def act(server, action, folder, **more):
    return server.ask(f"/api/fovea/captions/{action}", {"folder": str(folder), **more})


def thumbnail(server, folder, file, **more):
    return Image.open(
        BytesIO(server.fetch(f"/api/fovea/thumbnail?{urlencode(dict(folder=folder, file=file, **more))}"))
    )


def test_thumbnails_of_images_and_videos(server, folder):
    shutil.copy(server.home / "input" / "cat.png", folder / "猫 #1 & 100%.png")
    shutil.copy(server.home / "input" / "example.mp4", folder)
    assert thumbnail(server, folder, "猫 #1 & 100%.png").size == (256, 170)
    assert thumbnail(server, folder, "猫 #1 & 100%.png", size="large").size == (451, 300)
    assert thumbnail(server, folder, "example.mp4").size == (160, 96)


def test_the_routes_reach_only_captions_in_the_allowed_folders(server, folder, tmp_path):
    shutil.copy(folder / "00.png", tmp_path / "private.png")
    (tmp_path / "private.txt").write_text("secret")
    (folder / "notes.txt").write_text("secret")
    for link, target in {"out": "", "linked.png": "private.png", "25.txt": "private.txt"}.items():
        (folder / link).symlink_to(tmp_path / target)
    before = {file: file.read_bytes() for file in (*tmp_path.iterdir(), *folder.iterdir()) if file.is_file()}

    for action in ("page", "card", "save", "mark", "mark_matches", "preview", "replace", "commonest", "restore"):
        with pytest.raises(Refused, match=r"400 .*outside the folders"):
            act(server, action, tmp_path, file="private.png", text="x", find="secret")
    outside = [str(tmp_path / "private.png"), "../../input/example.png", "out/private.png"]
    for file in (*outside, "notes.txt", "notes.png", "a\0.png", "", "25.png"):
        with pytest.raises(Refused, match=": 400"):
            act(server, "save", folder, file=file, text="x")
    for file in (*outside, "linked.png", "notes.txt"):
        with pytest.raises(Refused, match=": 400"):
            thumbnail(server, folder, file)
    for more in ({"extension": ".py"}, {"extension": ".png"}, {"text": 7}, {"text": "\ud83d"}):
        with pytest.raises(Refused, match=": 400"):
            act(server, "save", folder, **{"file": "00.png", "text": "x"} | more)
    with pytest.raises(Refused, match=r"409 .*changed meanwhile"):
        act(server, "save", folder, file="00.png", text="x", version="old")
    form = json.dumps({"folder": str(folder), "file": "linked.png", "text": "x"}).encode()
    with pytest.raises(OSError, match="400"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/fovea/captions/save", form)

    assert not act(server, "page", folder, search="secret", recursive=True)["matches"]
    assert {file: file.read_bytes() for file in (*tmp_path.iterdir(), *folder.iterdir()) if file.is_file()} == before


def test_undo_takes_back_only_the_run_that_it_named(server, folder):
    saved = act(server, "save", folder, file="25.png", text="one")
    named = act(server, "last_run", folder)["run"]
    act(server, "save", folder, file="25.png", text="two", version=saved["version"])
    with pytest.raises(Refused, match=": 409"):
        act(server, "restore", folder, run=named)
    assert (folder / "25.txt").read_text() == "two"


@pytest.fixture(scope="module", params=["pinned", pytest.param("newest", marks=pytest.mark.full)])
def page(request, server):
    newest = request.param == "newest"
    frontend = overlay(sys.executable, "newest-frontend", ["comfyui-frontend-package"]) if newest else None
    with browser.comfyui_page(server, frontend) as page:
        yield page


def open_template(server, page, name, values):
    """`values` replaces those of the template's own node, by position."""
    workflow = server.ask(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json")
    (node,) = (node for node in workflow["nodes"] if "dataset" in node["widgets_values"])
    node["widgets_values"] = [values.get(place, value) for place, value in enumerate(node["widgets_values"])]
    browser.open_workflow(page, workflow)


def caption(place, number):
    return place.get_by_label(f"Caption of {number:02}.png")


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def test_captions_are_edited_with_the_keyboard_and_never_over_a_change(server, page, folder):
    (folder / "00.txt").write_text(MARKUP)
    open_template(server, page, "review_captions", {0: str(folder)})
    gallery = page.locator(".fovea-gallery")
    expect(gallery.locator(".fovea-status")).to_have_text("26 files · 1 without a caption")
    expect(caption(gallery, 0)).to_have_value(MARKUP)
    expect(gallery.locator("img").first).to_have_js_property("naturalWidth", 150)

    caption(gallery, 0).fill("été")
    page.keyboard.press("Enter")
    expect(caption(gallery, 1)).to_be_focused()
    assert (folder / "00.txt").read_text("utf-8") == "été"
    for key in ("x", "Delete", "Escape", "Alt+m"):
        page.keyboard.press(key)
    expect(gallery.locator("[aria-pressed=true]")).to_have_count(1)
    assert (folder / "01.txt").read_text() == "a cat, photo 1"

    page.keyboard.press("Tab")
    (folder / "02.txt").write_text(MARKUP)
    page.keyboard.insert_text("mine ")
    page.keyboard.press("PageDown")
    expect(gallery.locator("blockquote")).to_have_text(MARKUP)
    assert (folder / "02.txt").read_text() == MARKUP and not page.evaluate("window.broken")
    press(gallery, "Keep mine")
    expect(gallery.locator(".fovea-card").nth(2).locator(".fovea-badge")).to_have_text("saved")
    assert "mine " in (folder / "02.txt").read_text() + " "

    caption(gallery, 23).press("Enter")
    expect(caption(gallery, 24)).to_be_focused()
    for label, number in (("Missing", 25), ("Marked to redo", 1)):
        gallery.get_by_label("Show", exact=True).select_option(label=label)
        expect(gallery.locator(".fovea-name")).to_have_text([f"{number:02}.png"])
    assert page.evaluate("app.graph.getNodeById(1).serialize().widgets_values") == [str(folder), ".txt", False]


def test_words_are_counted_replaced_and_brought_back(server, page, folder):
    open_template(server, page, "review_captions", {0: str(folder)})
    gallery = page.locator(".fovea-gallery")
    expect(caption(gallery, 0)).to_have_value("a cat, photo 0")
    press(gallery, "Words")
    press(gallery, "tags")
    press(gallery, "photo 12 1")
    expect(gallery.locator(".fovea-name")).to_have_text(["12.png"])
    press(gallery, "Redo all")
    press(gallery, "Mark them")
    expect(gallery.locator(".fovea-card [aria-pressed=true]")).to_have_count(1)

    press(gallery, "Replace")
    gallery.get_by_label("Find", exact=True).fill("cat")
    gallery.get_by_label("Replace with").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(gallery.locator("ins").first).to_have_text(MARKUP)
    assert (folder / "24.txt").read_text() == "a cat, photo 24"
    press(gallery, "Replace in 25 captions")
    expect(caption(gallery, 12)).to_have_value(f"a {MARKUP}, photo 12")
    press(gallery, "Undo")
    press(gallery, "Yes, undo")
    expect(caption(gallery, 12)).to_have_value("a cat, photo 12")
    assert (folder / "24.txt").read_text() == "a cat, photo 24" and not page.evaluate("window.broken")


def test_the_gallery_follows_a_typed_and_a_wired_folder(server, page, folder):
    open_template(server, page, "review_captions", {0: "typo"})
    gallery = page.locator(".fovea-gallery")
    expect(gallery).to_contain_text("There is no folder typo")
    if page.evaluate("LiteGraph.vueNodesMode"):
        page.get_by_role("textbox", name="folder", exact=True).fill("dataset")
    else:
        browser.open_dropdown(page, "FoveaReviewCaptions", "folder")
        page.locator(".graphdialog input").fill("dataset")
        page.keyboard.press("Enter")
    expect(gallery.locator(".fovea-name")).to_have_text(["example.png"])

    wire = """(folder) => {
        const [text, review] = [LiteGraph.createNode("PrimitiveString"), app.graph.getNodeById(1)];
        app.graph.add(text);
        text.widgets[0].value = folder;
        text.connect(0, review, review.findInputSlot("folder"));
    }"""
    page.evaluate(wire, str(folder))
    expect(gallery).to_contain_text("Run the workflow once")
    assert browser.press_run(page) is None
    expect(gallery.locator(".fovea-status")).to_contain_text("26 files")


def test_the_folder_node_shows_captions_as_it_runs_and_undoes_them(server, page, folder):
    open_template(server, page, "caption_folder", {0: str(folder), 1: MARKUP, 2: "overwrite", 6: 24, 11: 1})
    browser.start_run(page)
    newest = page.locator(".fovea-latest .fovea-card").first
    expect(newest.locator("p")).to_contain_text(MARKUP, timeout=120_000)
    server.fetch("/interrupt", {})
    browser.end_of_run(page)
    written = sorted(file for file in folder.glob("*.txt") if MARKUP in file.read_text("utf-8"))
    expect(page.locator(".fovea-panel", has_text="Stopped")).to_contain_text(f"{len(written)} of 26")
    expect(newest.locator(".fovea-name")).to_have_text(f"{written[-1].stem}.png")
    expect(newest.locator("img")).to_have_js_property("naturalWidth", 150)

    if not page.evaluate("LiteGraph.vueNodesMode"):  # which fold their advanced inputs by themselves
        hidden = "app.graph.getNodeById(2).widgets.filter((widget) => widget.hidden).map((widget) => widget.name)"
        assert "pattern" in page.evaluate(hidden) and not {"limit", "batch_size"} & set(page.evaluate(hidden))

    press(page, "Review captions")
    dialog = page.locator(".fovea-dialog")
    dialog.get_by_label("Show", exact=True).select_option(label="Truncated")
    expect(dialog.locator(".fovea-status")).to_contain_text(f"{len(written)} of 26 files")
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)

    press(page, "Review captions")
    dialog.get_by_label(f"Caption of {written[-1].stem}.png").fill("an edit")
    dialog.get_by_role("button", name="Close").click()
    expect(newest.locator("p")).to_have_text("an edit")
    press(page, "Undo last change")
    press(page, "Yes, undo")
    expect(newest.locator("p")).to_contain_text(MARKUP)

    press(page, "Undo last change")
    press(page, "Yes, undo")
    expect(page.locator(".fovea-tool")).to_contain_text(f"{len(written)} restored")
    expect(page.locator(".fovea-latest")).not_to_contain_text(MARKUP)
    assert (folder / "00.txt").read_text() == "a cat, photo 0" and not page.evaluate("window.broken")
    if not page.evaluate("LiteGraph.vueNodesMode"):
        press(page, "More settings")
        assert not page.evaluate(hidden)
