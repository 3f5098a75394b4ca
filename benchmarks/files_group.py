"""A Q4_K_M GGUF from llama.cpp's quantiser against our own int4."""

import gc
from typing import Any

import torch
from rival_files import gguf_files
from subject import build, check, decoding

from fovea_vlm import load
from workbench.load_peak import load_peak_gib


def run() -> dict[str, Any]:
    model, mmproj = gguf_files("Q4_K_M")
    files_gib = (model.stat().st_size + mmproj.stat().st_size) / 2**30
    raw: dict[str, Any] = {"files_gib": files_gib, "peak_gib": load_peak_gib(model, "auto")}
    for name, make in (("Q4_K_M", lambda: load(model)), ("int4", lambda: build(precision="int4"))):
        vlm = make()
        vlm.weights.model.generation_config.stop_loops = False  # random weights may repeat themselves
        if vlm.weights.precision != name:
            raise SystemExit(f"{name} was loaded as {vlm.weights.precision}")
        raw[name] = {"error": check(vlm), "decode": decoding(vlm, repeats=3), "weights_gib": vlm.weights.nbytes / 2**30}
        del vlm
        gc.collect()
        torch.cuda.empty_cache()
    gguf, int4 = (raw[name]["decode"]["tokens_per_second"] for name in ("Q4_K_M", "int4"))
    return {"gguf_decode_vs_int4": gguf / int4, "gguf_peak_over_files_gib": raw["peak_gib"] - files_gib, "raw": raw}
