"""The gallery's routes. Each names a dataset as the nodes do, so it reaches no further than they can."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from ..engine.tasks.dataset_files import Dataset
from ..engine.tasks.dataset_history import ChangedMeanwhile, History
from ..engine.tasks.dataset_review import Replacement, Review
from ..errors import FoveaError
from .folders import open_dataset

_SIDES = {"small": 256, "large": 1024}
_THUMBNAILERS = ThreadPoolExecutor(2, "fovea-thumbnails")  # few, to leave the cores to a run's own images


class _Asked(dict[str, Any]):
    """The JSON that the page sent."""

    def take(self, name: str, default: Any) -> Any:
        if type(value := self.get(name, default)) is not type(default):
            raise FoveaError(f"{name} must be of the type {type(default).__name__}, not {value!r}.")
        return value

    def dataset(self) -> Dataset:
        return open_dataset(self.take("folder", ""), self.take("extension", ""), self.take("recursive", False))

    def review(self) -> Review:
        return Review(self.dataset())

    def chosen(self) -> tuple[str, str]:
        return self.take("show", "all"), self.take("search", "")

    def replacement(self) -> Replacement:
        texts = self.take("find", ""), self.take("by", "")
        return Replacement(*texts, self.take("match_case", False), self.take("whole_words", False))


def _last_run(asked: _Asked) -> dict[str, Any]:
    undo = History(asked.dataset()).last()
    return {"run": undo.run, "text": str(undo)}


def _restore(asked: _Asked) -> dict[str, Any]:
    history = History(asked.dataset())
    if (undo := history.last()).run != asked.take("run", ""):
        raise ChangedMeanwhile("Something else has changed the captions since, so nothing was undone. Try again.")
    result = history.restore(undo)
    return {"text": str(result), "changed_since": result.changed_since, "failed": result.failed}


_ACTIONS: dict[str, Callable[[_Asked], dict[str, Any]]] = {
    "page": lambda asked: asked.review().page(asked.take("page", 0), *asked.chosen()),
    "card": lambda asked: asked.review().card(asked.take("file", "")),
    "save": lambda asked: asked.review().save(*(asked.take(name, "") for name in ("file", "text", "version"))),
    "mark": lambda asked: asked.review().mark(asked.take("file", ""), asked.take("on", True)),
    "mark_matches": lambda asked: asked.review().mark_matches(*asked.chosen(), asked.take("on", True)),
    "preview": lambda asked: asked.review().preview(asked.replacement()),
    "replace": lambda asked: asked.review().replace(asked.replacement(), asked.take("token", "")),
    "commonest": lambda asked: asked.review().commonest(asked.take("unit", "words")),
    "last_run": _last_run,
    "restore": _restore,
}


def add_review_routes(routes: web.RouteTableDef) -> None:
    routes.get("/fovea/thumbnail")(_thumbnail)
    routes.post("/fovea/captions/{action}")(_act)


async def _act(request: web.Request) -> web.Response:
    if (action := _ACTIONS.get(request.match_info["action"])) is None:
        raise web.HTTPNotFound
    try:
        # Another site's page can post a form here, but it cannot post JSON.
        asked = _Asked(await request.json()) if request.content_type == "application/json" else None
    except (ValueError, TypeError):
        asked = None
    if asked is None:
        return _refusal(FoveaError("Send a JSON object, as application/json."))
    try:
        return web.json_response(await asyncio.to_thread(action, asked))
    except FoveaError as error:
        return _refusal(error)


async def _thumbnail(request: web.Request) -> web.Response:
    from ..engine.tasks.dataset_thumbnails import stamp, thumbnail

    query = request.query

    def answer() -> web.Response:
        dataset, file = open_dataset(query.get("folder", ""), "", False), query.get("file", "")
        headers = {"ETag": f'"{stamp(dataset, file)}"', "Cache-Control": "private, no-cache"}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        jpeg = thumbnail(dataset, file, _SIDES.get(query.get("size", ""), _SIDES["small"]))
        return web.Response(body=jpeg, content_type="image/jpeg", headers=headers)

    try:
        return await asyncio.get_running_loop().run_in_executor(_THUMBNAILERS, answer)
    except FoveaError as error:
        return _refusal(error)


def _refusal(error: FoveaError) -> web.Response:
    return web.json_response({"error": str(error)}, status=409 if isinstance(error, ChangedMeanwhile) else 400)
