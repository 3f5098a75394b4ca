"""What ComfyUI loads. The nodes import the engine's heavy modules only when they run."""

import asyncio
import logging

from aiohttp import web
from comfy_api.latest import ComfyExtension, io

from ..kernels import custom_ops
from .caption_folder import FoveaCaptionFolder
from .comfy_internals import PromptServer, default_device, register_folders
from .compare_backends import FoveaCompareBackends
from .detect import FoveaDetect
from .enhance_prompt import FoveaEnhancePrompt
from .generate import FoveaGenerate
from .json_field import FoveaJsonField
from .load_model import FoveaLoadModel
from .review_captions import FoveaReviewCaptions
from .review_routes import add_review_routes
from .versions import library_problem
from .wording import FoveaWording


class FoveaExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_folders()
        custom_ops.register()
        PromptServer.instance.routes.get("/fovea/backends")(_backends)
        add_review_routes(PromptServer.instance.routes)
        if problem := library_problem():
            logging.warning(problem)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            FoveaLoadModel,
            FoveaGenerate,
            FoveaCaptionFolder,
            FoveaReviewCaptions,
            FoveaDetect,
            FoveaCompareBackends,
            FoveaWording,
            FoveaEnhancePrompt,
            FoveaJsonField,
        ]


async def _backends(_: web.Request) -> web.Response:
    """For the loader's dropdowns: why each choice cannot run here, or null."""
    from ..patches.attention.priority import availability

    # The first call compiles a kernel, which must not stall the server.
    return web.json_response(await asyncio.to_thread(availability, default_device()))
