"""The real frontend in Chromium: the pinned one with canvas nodes, and the newest with Vue nodes."""

import json
import re
import sys
from pathlib import Path

import pytest

from workbench.environment import overlay
from workbench.hosting import PACK_FOLDER
from workbench.pack import ROOT
from workbench.workflows import as_prompt

browser = pytest.importorskip("workbench.browser")
expect = browser.expect
pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]
EXAMPLES = sorted(file.stem for file in (ROOT / "example_workflows").glob("*.json"))
ALWAYS_RUN = "detect", "json", "video"
FROZEN = Path(__file__).with_name("frozen")
MARKUP = '<img src=x onerror="window.broken=1"> **bold** [[link|http://127.0.0.1/]]'


@pytest.fixture(scope="module", params=["pinned", "newest"])
def page(request, server):
    newest = request.param == "newest"
    frontend = overlay(sys.executable, "newest-frontend", ["comfyui-frontend-package"]) if newest else None
    with browser.comfyui_page(server, frontend) as page:
        version = page.evaluate("window.__COMFYUI_FRONTEND_VERSION__")
        assert (version == "1.47.12") != newest
        yield page


def example(server, name):
    return server.ask(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json")


def as_sent(page):
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {key: node["inputs"] for key, node in prompt.items() if node["class_type"].startswith("Fovea")}


def set_widgets(page, kind, **values):
    script = """([kind, values]) => {
        for (const node of app.graph.nodes.filter((node) => node.type === kind))
            for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
    }"""
    page.evaluate(script, [kind, values])


@pytest.mark.parametrize("page", ["pinned", pytest.param("newest", marks=pytest.mark.full)], indirect=True)
def test_every_example_opens_and_runs(server, page, request):
    is_full = request.config.getoption("--full")
    assert sorted(server.ask("/workflow_templates")[PACK_FOLDER]) == EXAMPLES
    known = server.ask("/object_info")
    for name in EXAMPLES:
        workflow = example(server, name)
        browser.open_workflow(page, workflow)
        assert page.evaluate("app.graph.nodes.every((node) => node.type in LiteGraph.registered_node_types)"), name
        expected, sent = as_prompt(workflow, known), as_sent(page)
        assert sent and sent == {key: expected[key]["inputs"] for key in sent}, name
        if not (is_full or name in ALWAYS_RUN):
            continue
        for kind in ("FoveaGenerate", "FoveaCaptionFolder", "FoveaDetect"):
            set_widgets(page, kind, max_tokens=12)  # a random model never stops by itself
        if name == "json":  # whose next node needs a whole document
            set_widgets(page, "FoveaGenerate", json_schema='{"const": {"people": 2}}', max_tokens=40)
        if name == "enhance_prompt":  # which has no max_tokens to lower
            browser.start_run(page)
            expect(page.locator(".fovea-answer[data-label*='of 2']:visible")).to_be_visible()
            cancel(server, page)
            continue
        assert browser.press_run(page) is None, name
        page.locator(".fovea-answer, .fovea-card").first.wait_for(state="attached")


@pytest.mark.parametrize("version", [file.stem.partition("-")[2] for file in FROZEN.glob("workflow-*.json")])
def test_workflows_saved_by_earlier_versions_mean_the_same(page, version):
    browser.open_workflow(page, json.loads((FROZEN / f"workflow-{version}.json").read_bytes()))
    then, now = json.loads((FROZEN / f"prompt-{version}.json").read_bytes()), as_sent(page)
    assert now.keys() == {key for key, node in then.items() if node["class_type"].startswith("Fovea")}
    for key, inputs in now.items():
        assert then[key]["inputs"].items() <= inputs.items()


def test_the_answer_stays_as_text_with_its_summary_warnings_and_copy_button(server, page):
    browser.open_workflow(page, example(server, "caption"))
    set_widgets(page, "FoveaLoadModel", attention="blackwell_fmha")
    set_widgets(page, "FoveaGenerate", json_schema=json.dumps({"const": MARKUP}))
    assert browser.press_run(page) is None
    panel = page.locator(".fovea-panel", has_text="tok/s")
    answer = panel.locator(".fovea-answer").text_content()
    assert json.loads(answer) == MARKUP
    assert panel.locator("img, a, strong").count() == 0 and not page.evaluate("window.broken")
    assert "blackwell_fmha" in " ".join(panel.locator(".fovea-warning").all_text_contents())
    assert "tok/s · vision sdpa · prefill sdpa" in panel.locator(".fovea-summary").text_content()

    panel.get_by_role("button", name="Copy").click()
    panel.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == answer
    saved = page.evaluate("app.graph.serialize().nodes.find((node) => node.type === 'FoveaGenerate').widgets_values")
    assert len(saved) == 20 and saved[4:6] == [0, "fixed"]  # the panel is not saved, and the seed stays

    set_widgets(page, "FoveaGenerate", json_schema="{")
    message = browser.press_run(page)
    assert page.locator(".fovea-panel", has_text="Stopped").locator(".fovea-warning").text_content() == message.strip()
    page.keyboard.press("Escape")


def test_the_dropdown_says_why_a_backend_cannot_run(server, page):
    browser.open_workflow(page, example(server, "caption"))
    browser.open_dropdown(page, "FoveaLoadModel", "attention")
    page.get_by_text("rdna4_h72 (not here: Triton needs").click()
    assert as_sent(page)["1"]["attention"] == "rdna4_h72"


def test_every_example_has_a_note_and_a_thumbnail(server):
    for name in EXAMPLES:
        assert any(node["type"] == "Note" and node["widgets_values"][0] for node in example(server, name)["nodes"])
        assert server.fetch(f"/api/workflow_templates/{PACK_FOLDER}/{name}.jpg").startswith(b"\xff\xd8"), name


def open_tab(server, page, **widgets):
    """A loader and a Generate, in a tab of their own. All such tabs have the same ids, down to the workflow's."""
    browser.open_workflow(page, example(server, "rewrite_prompt") | {"id": "00000000-0000-4000-8000-000000000001"})
    set_widgets(page, "FoveaGenerate", **{"max_tokens": 8} | widgets)
    return page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")


def switch_to(page, tab):
    page.locator(".workflow-tab").get_by_text(tab, exact=True).click()
    page.wait_for_function("(tab) => app.extensionManager.workflow.activeWorkflow.filename === tab", arg=tab)
    page.mouse.move(700, 850)  # else the tab's preview covers the Run button


def cancel(server, page):
    server.fetch("/interrupt", {})
    browser.end_of_run(page)


def panel_of_generate(page):
    return page.locator(".fovea-panel:visible", has_text="In use")


def test_an_answer_is_shown_in_its_own_tab_only(server, page):
    other = open_tab(server, page)
    own = open_tab(server, page, max_tokens=20_000)
    panel = panel_of_generate(page)
    browser.start_run(page)
    expect(panel).to_contain_text("Running")
    set_widgets(page, "FoveaGenerate", json_schema='{"const": "mine"}')
    page.evaluate("app.queuePrompt(0)")  # waits behind the first run
    switch_to(page, other)
    page.evaluate("new Promise((next) => app.api.addEventListener('fovea.text', next, { once: true }))")
    assert panel.locator(".fovea-body").text_content() == ""
    page.evaluate("() => { window.second = new Promise((end) => app.api.addEventListener('execution_success', end)) }")
    cancel(server, page)
    page.evaluate("window.second")
    assert panel.locator(".fovea-body").text_content() == ""
    switch_to(page, own)
    expect(panel.locator(".fovea-answer")).to_have_text('"mine"')
    switch_to(page, other)  # older pages have by now filed the output under this tab
    expect(panel.locator(".fovea-body")).to_have_text("")


@pytest.mark.full
def test_an_answer_inside_a_subgraph_outlasts_a_change_of_tab(server, page):
    other = open_tab(server, page)
    own = open_tab(server, page, json_schema='{"const": "inside"}', max_tokens=20)
    page.evaluate("() => { app.graph.convertToSubgraph(new Set(app.graph.nodes.filter((node) => node.id == 2))) }")
    assert browser.press_run(page) is None
    switch_to(page, other)
    switch_to(page, own)
    page.evaluate("""() => {
        const outer = app.graph.nodes.find((node) => node.subgraph);
        app.canvas.openSubgraph(outer.subgraph, outer);
    }""")
    expect(panel_of_generate(page).locator(".fovea-answer")).to_have_text('"inside"')


@pytest.mark.full
def test_an_answer_is_marked_as_old_until_a_run_confirms_it(server, page):
    open_tab(server, page)
    panel = panel_of_generate(page)
    assert browser.press_run(page) is None
    expect(panel).to_contain_text("tok/s")
    set_widgets(page, "FoveaLoadModel", attention="sage", strict=True)
    assert browser.press_run(page)
    page.keyboard.press("Escape")
    expect(panel).to_contain_text(re.compile("From an earlier run|Stopped"))
    set_widgets(page, "FoveaLoadModel", attention="auto", strict=False)
    assert browser.press_run(page) is None
    expect(panel.locator(".fovea-summary")).to_have_text(re.compile(r"^\d+ tok/s"))
    set_widgets(page, "FoveaGenerate", max_tokens=0)  # which the server refuses to queue
    page.evaluate("app.queuePrompt(0)")
    expect(panel).to_contain_text("From an earlier run")
    page.keyboard.press("Escape")


@pytest.mark.full
def test_reasoning_and_truncated_answers_are_labelled_and_cancel_keeps_the_text(server, page):
    open_tab(server, page, max_tokens=20_000, count=2, thinking="on")
    set_widgets(page, "FoveaLoadModel", model="Qwen/Qwen3.5-4B")
    panel = panel_of_generate(page)
    browser.start_run(page)
    expect(panel.locator(".fovea-answer")).to_have_attribute("data-label", re.compile("[12] of 2 · reasoning"))
    cancel(server, page)
    expect(panel).to_contain_text("Stopped")
    assert panel.locator(".fovea-answer").text_content()

    set_widgets(page, "FoveaGenerate", max_tokens=6, thinking="off")
    assert browser.press_run(page) is None
    expect(panel.locator(".fovea-answer").last).to_have_attribute("data-label", "2 of 2 · truncated")


def test_the_node_says_whether_the_prompt_or_the_preset_is_in_use(server, page):
    browser.open_workflow(page, example(server, "caption"))
    line = page.locator(".fovea-asked:visible")
    expect(line).to_have_text("In use: the preset detailed_caption.")
    page.get_by_role("textbox", name=re.compile("^prompt$|own question")).first.fill("a fox")
    expect(line).to_have_text("In use: your prompt. Empty it to use the preset detailed_caption.")
    browser.open_dropdown(page, "FoveaGenerate", "preset")
    page.get_by_text("rewrite_image_prompt", exact=True).last.click()
    expect(line).to_have_text("In use: the preset rewrite_image_prompt, on your prompt.")


CONTRAST = """(warning) => {
    const light = (colour) => {
        const canvas = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { fillStyle: colour });
        canvas.fillRect(0, 0, 1, 1);
        const linear = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => (value / 255) ** 2.2);
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
    };
    const ratio = light(getComputedStyle(warning).color) / light(getComputedStyle(warning.parentNode).backgroundColor);
    return Math.max(ratio, 1 / ratio);
}"""


@pytest.mark.full
def test_a_new_nodes_answer_has_room_and_its_warnings_can_be_read_in_both_themes(server, page):
    open_tab(server, page)
    assert browser.press_run(page) is None
    for theme in ("light", "dark"):
        browser.set_theme(page, theme)
        assert panel_of_generate(page).locator(".fovea-warning").first.evaluate(CONTRAST) > 4.5, theme

    page.evaluate("""() => {
        app.graph.clear();
        app.canvas.selectNode(app.graph.add(Object.assign(LiteGraph.createNode("FoveaGenerate"), { pos: [100, 0] })));
    }""")
    body = panel_of_generate(page).locator(".fovea-body")
    expect(body).to_have_text("")
    assert body.evaluate("(body) => body.clientHeight / parseFloat(getComputedStyle(body).lineHeight)") > 7
    page.get_by_role("button", name="Toggle properties panel").click()
    side = page.get_by_test_id("properties-panel")
    expect(side).to_contain_text("max_tokens")
    assert "fovea_panel" not in side.text_content()
    side.get_by_role("button", name="Toggle properties panel").click()


@pytest.mark.full
def test_compare_backends_shows_a_table_and_copies_the_report(server, page):
    browser.open_workflow(page, example(server, "compare_backends"))
    assert browser.press_run(page) is None
    panel = page.locator(".fovea-panel:visible", has_text="backends ran")
    expect(panel.locator("td:first-child")).to_have_text(["auto", "sdpa", "eager"])
    assert "{" not in panel.text_content()
    panel.get_by_role("button", name="Copy").click()
    panel.get_by_role("button", name="Copied").wait_for()
    assert "eager" in json.loads(page.evaluate("navigator.clipboard.readText()"))["backends"]
