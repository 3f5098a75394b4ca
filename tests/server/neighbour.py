"""A second node pack, which the tests install beside Fovea. Like any other pack, it cannot import Fovea."""

import copy
import ctypes
import gc
import importlib
import itertools
import json
import os
import runpy
import sys
import warnings
from dataclasses import replace

import comfy.model_management as management
import psutil
import torch
from aiohttp import web
from comfy.model_patcher import ModelPatcher
from comfy.sd1_clip import SD1Tokenizer
from comfy_api.latest import InputImpl
from server import PromptServer

GIB = 2**30
NODE_CLASS_MAPPINGS = {}


def node(*outputs, **inputs):
    """Makes a node of a function. An input is a type's name, or a default value."""
    kinds = {int: "INT", float: "FLOAT", str: "STRING"}
    required = {
        name: (value,) if str(value).isupper() else (kinds[type(value)], {"default": value})
        for name, value in inputs.items()
    }

    def register(function):
        members = {"INPUT_TYPES": staticmethod(lambda: {"required": required}), "run": staticmethod(function)}
        members |= {"RETURN_TYPES": outputs, "FUNCTION": "run", "CATEGORY": "test"}
        name = "Neighbour" + function.__name__.title().replace("_", "")
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return register


@node("IMAGE", count=1, first=0, width=96, height=64, channels=3, gain="1")
def images(count, first, width, height, channels, gain):
    def image(seed):
        coarse = torch.rand(1, channels, 3, 3, generator=torch.Generator().manual_seed(seed))
        return torch.nn.functional.interpolate(coarse, (height, width))[0].movedim(0, -1)

    batch = torch.stack([image(first + index) for index in range(max(count, 1))])[:count]
    return (batch.mul_(float(gain)),)


@node("VIDEO", video="VIDEO")
def lazy_crop(video):
    """A stand-in for the Crop Video node of newer ComfyUI, whose stream is still the uncropped file."""

    class Cropped(InputImpl.VideoFromFile):
        def get_dimensions(self):
            return 32, 32

        def save_to(self, path, **options):
            parts = self.get_components()
            parts.images = parts.images[:, :32, :32]
            InputImpl.VideoFromComponents(parts).save_to(path, **options)

    return (Cropped(video.get_stream_source()),)


@node("CLIP")
def clip():
    """Core's real tokenizer, with no text encoder behind it."""

    class Clip:
        tokenize = SD1Tokenizer().tokenize_with_weights

        def encode_from_tokens_scheduled(self, tokens):
            return [token for token, _ in tokens["l"][0]]

    return (Clip(),)


@node("STRING", vlm="FOVEA_VLM")
def identity(vlm):
    """Differs between two loads of a model."""
    return (vars(vlm.weights).setdefault("identity", os.urandom(8).hex()),)


@node("FOVEA_VLM", vlm="FOVEA_VLM", answers="[]")
def script(vlm, answers):
    """The model runs, and then its random words are replaced by these."""

    def run(*arguments, **options):
        run = vlm.run(*arguments, **options)
        replies = zip(run.in_order(), json.loads(answers), strict=True)
        run.in_order = lambda: (replace(reply, text=text, finish_reason="stop") for reply, text in replies)
        return run

    scripted = copy.copy(vlm)
    scripted.run = run
    return (scripted,)


@node("FOVEA_VLM", "STRING", after="FOVEA_VLM", gib=0.0, seed=0)
def sampler(after, gib, seed):
    """Claims the GPU as a sampler does, and really uses what it asked for."""
    device = management.get_torch_device()
    model = ModelPatcher(torch.nn.Sequential(torch.nn.Linear(4096, 4096)), device, torch.device("cpu"))
    management.load_models_gpu([model], memory_required=int(gib * GIB))
    torch.ones(int(gib * GIB), dtype=torch.uint8, device=device)
    places = {tensor.device.type for tensor in after.weights.model.state_dict().values()}
    return after, json.dumps({"places": sorted(places), "vram": vram()})


@node("FOVEA_VLM", vlm="FOVEA_VLM", what="evict", step=1, seed=0)
def fault(vlm, what, step, seed):
    """Evicts the model now. Or, at a step of its next run, cancels that or lets memory run out."""
    steps = itertools.count(1)

    def strike(*_):
        if next(steps) == step:
            hook.remove()
            if what == "memory":
                raise torch.OutOfMemoryError("planted")
            management.interrupt_current_processing()

    if what == "evict":
        management.unload_all_models()
    else:
        hook = vlm.weights.model.get_input_embeddings().register_forward_hook(strike)
    return (vlm,)


@node("STRING", file="")
def drawn_experts(file):
    """From here on, Fovea's loader draws the experts that a narrow checkpoint lacks."""
    pack = next(module for module in sys.modules if module.endswith(".nodes.load_model")).removesuffix(
        ".nodes.load_model"
    )
    streaming = importlib.import_module(f"{pack}.engine.loading.streaming")
    runpy.run_path(file)["drawing_experts"](streaming).start()
    return (pack,)


@node("STRING")
def kernels():
    device, generator = management.get_torch_device(), torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 75, heads, 72, generator=generator).bfloat16().to(device) for heads in (8, 2, 2))
    angles = torch.rand(75, 36, generator=generator).repeat(1, 2).to(device) * 6
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A Fovea op ran on plain torch")
        turned = torch.ops.fovea.qk_rope(q, k, angles.cos(), angles.sin())
        mixed = torch.ops.fovea.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal="top_left")
    try:
        torch.ops.fovea.attention(q.float(), q.float(), q.float())
        refusal = None
    except RuntimeError as error:
        refusal = str(error)

    def rope(x):
        return x * angles.cos()[:, None] + torch.cat([-x[..., 36:], x[..., :36]], -1) * angles.sin()[:, None]

    exact = (x.cpu().double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True).transpose(1, 2)
    findings = {
        "device": mixed.device.type,
        "rope_is_exact": all(
            torch.equal(got, rope(x.float()).bfloat16()) for got, x in zip(turned, (q, k), strict=True)
        ),
        "attention_error": float((mixed.cpu() - expected).norm() / expected.norm()),
        "refusal": refusal,
    }
    return (json.dumps(findings),)


def is_ours(thing):
    return type(thing).__module__.endswith(".engine.loading.weights")  # torchvision has a class of that name too


def vram():
    return 0 if management.cpu_mode() else torch.cuda.memory_allocated()


class Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


def heap():
    """What is allocated, where glibc says so. The resident size also swings with the holes between."""
    ask = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if ask is None:
        return psutil.Process().memory_info().rss
    ask.restype = Mallinfo
    return ask().used + ask().mapped


@PromptServer.instance.routes.get("/neighbour/memory")
async def memory(_):
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    management.soft_empty_cache()
    return web.json_response(
        {
            "host": psutil.Process().memory_info().rss,
            "heap": heap(),
            "vram": vram(),
            "loaded": sum(type(model).__name__ == "WholeModelPatcher" for model in management.loaded_models()),
            "alive": sum(type(thing).__qualname__ == "Weights" and is_ours(thing) for thing in gc.get_objects()),
        }
    )


@PromptServer.instance.routes.get("/neighbour/process")
async def process(_):
    import comfy.memory_management

    return web.json_response(
        {
            "modules": list(sys.modules),
            "allocator": None if management.cpu_mode() else torch.cuda.get_allocator_backend(),
            "dynamic_vram": comfy.memory_management.aimdo_enabled,
        }
    )
