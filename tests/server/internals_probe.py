"""A node that calls nodes/comfy_internals.py inside the real server, for test_comfy_internals.py."""

import json
import sys
from types import SimpleNamespace

from comfy import model_management
from comfy.cli_args import args
from comfy_api.latest import ComfyAPISync


def fovea(name):
    return next(module for path, module in list(sys.modules.items()) if path.endswith(f"Fovea.nodes.{name}"))


class InternalsProbe:
    CATEGORY, FUNCTION, RETURN_TYPES = "test", "run", ("STRING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        internals, moves = fovea("comfy_internals"), []
        device = internals.default_device()
        weights = SimpleNamespace(to_device=lambda: moves.append("to_device"), offload=lambda: moves.append("offload"))
        residency = fovea("residency")
        patcher = residency.WholeModelPatcher(residency.FoveaModel(weights), device, device, size=1000)
        internals.load_whole([patcher], 1000)
        findings = {
            "model_roots": list(map(str, internals.model_roots())),
            "preset_folder": str(internals.preset_folder()),
            "dataset_roots": list(map(str, internals.dataset_roots()))[:2],
            "device": device.type,
            "loaded_bytes": patcher.loaded_size(),
            "dynamic": patcher.is_dynamic(),
            "moves": moves,
            "cancelled": False,
        }
        internals.make_room(device, 2**60)
        findings["reserved_bytes"], findings["graphs"] = internals.reserved_bytes(), [internals.allows_graphs()]
        args.disable_cuda_graphs = True  # as a newer ComfyUI's flag leaves it
        findings["graphs"].append(internals.allows_graphs())

        fovea("live").Live("1").show("live", 1, 3)
        ComfyAPISync().execution.set_progress(5, 7)
        model_management.interrupt_current_processing()
        try:
            internals.watch_for_cancel()
        except model_management.InterruptProcessingException:
            findings["cancelled"] = True
        return (json.dumps(findings),)


NODE_CLASS_MAPPINGS = {"InternalsProbe": InternalsProbe}
