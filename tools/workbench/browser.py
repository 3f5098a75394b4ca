"""ComfyUI's real page in Chromium."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Page, Playwright, Route, sync_playwright
from playwright.sync_api import expect as expect

from .chromium import installed_browser
from .server import Server

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # the page asks comfy.org for news
]
# Chromium does not take a page that Playwright served for a local one, and would refuse it the server's websocket.
_PERMISSIONS = ["clipboard-read", "clipboard-write", "local-network-access"]
_RUN = """() => {
    window.ending = new Promise((resolve) => {
        for (const type of ["execution_success", "execution_error", "execution_interrupted"])
            app.api.addEventListener(type, ({ detail }) => resolve(detail), { once: true });
        setTimeout(() => resolve({ exception_message: "The workflow was refused, or never ended." }), 120000);
    });
}"""
_THEME = """() => {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = "var(--input-text)";
    const red = getComputedStyle(probe).color.match(/\\d+/)[0];
    probe.remove();
    return red > 128 ? "dark" : "light";
}"""
_WIDGET_CENTRE = """([type, name]) => {
    const node = app.graph.nodes.find((node) => node.type === type);
    const y = node.widgets.find((widget) => widget.name === name).last_y;
    return y && app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y + 10]);
}"""


@contextmanager
def comfyui_page(server: Server, frontend: Path | None = None) -> Iterator[Page]:
    """`frontend` is a folder with another comfyui-frontend-package, which is shown with Vue nodes."""
    settings = {"TutorialCompleted": True, "Minimap.Visible": False, "VueNodes.Enabled": frontend is not None}
    server.fetch("/api/settings", {f"Comfy.{name}": value for name, value in settings.items()})
    with sync_playwright() as playwright:
        browser = _launch(playwright)
        page = browser.new_page(viewport={"width": 1400, "height": 900}, permissions=_PERMISSIONS)
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        if frontend:
            page.route(
                f"{server.url}/**", lambda route: _serve(frontend / "comfyui_frontend_package" / "static", route)
            )
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page
        browser.close()


def _launch(playwright: Playwright) -> Browser:
    # Playwright's own comes first: it is downloaded when the installed one does not start.
    own = playwright.chromium.executable_path
    program = own if os.path.exists(own) else installed_browser()
    if program is None:
        raise RuntimeError("No Chromium, Chrome or Edge was found. `python tools/check.py` gets one.")
    return playwright.chromium.launch(executable_path=program, args=_FLAGS)


def _serve(static: Path, route: Route) -> None:
    """What --front-end-root does, without booting a second server."""
    file = static / (urlsplit(route.request.url).path.lstrip("/") or "index.html")
    if file.is_file():
        route.fulfill(path=file)
    else:
        route.continue_()


def open_workflow(page: Page, workflow: dict[str, Any]) -> None:
    page.evaluate("async (workflow) => { await app.loadGraphData(workflow) }", workflow)


def set_theme(page: Page, theme: str) -> None:
    if page.evaluate(_THEME) != theme:
        page.evaluate("app.extensionManager.command.execute('Comfy.ToggleTheme')")
        page.wait_for_function(f"(theme) => ({_THEME})() === theme", arg=theme)


def press_run(page: Page) -> str | None:
    """The error's message, if the run ends with one."""
    start_run(page)
    return end_of_run(page)


def start_run(page: Page) -> None:
    page.evaluate(_RUN)
    page.get_by_test_id("queue-button").click()


def end_of_run(page: Page) -> str | None:
    message: str | None = page.evaluate("window.ending").get("exception_message")
    return message


def open_dropdown(page: Page, node_type: str, widget: str) -> None:
    if page.evaluate("LiteGraph.vueNodesMode"):
        page.get_by_role("combobox", name=widget, exact=True).click()
    else:
        page.mouse.click(*page.wait_for_function(_WIDGET_CENTRE, arg=[node_type, widget]).json_value())


if __name__ == "__main__":  # the trial start of chromium.ensure_browser
    with sync_playwright() as trial:
        _launch(trial).close()
