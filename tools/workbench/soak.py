"""200 mixed runs through a real server: models, precisions, backends, decoders and cancels."""

from itertools import count, cycle
from typing import Any

from fovea_vlm.patches.attention.names import CHOICES

from .checkpoints import tiny_checkpoint
from .hosting import Flow, add_model
from .server import Server

_MODELS = [("qwen3_vl", "auto"), ("gemma4_e2b", "auto"), ("qwen3_vl", "int4"), ("qwen3_5", "int8")]
_ROUNDS = 10  # of five runs a model


def soak(server: Server) -> list[dict[str, Any]]:
    """The server's memory after each round. Every round asks the same, and must get the same answers."""
    for family in {family for family, _ in _MODELS}:
        add_model(server.home, f"soak/{family}", tiny_checkpoint(family))
    server.wait_until_ready()
    seeds = count()  # greedy answers ignore the seed, and ComfyUI's cache does not
    memory, answers, fallbacks = [], [], []
    for _ in range(_ROUNDS):
        backends, texts = cycle(CHOICES), []
        for family, precision in _MODELS:
            for run in ("one", "cancelled", "batch", "stock", "one"):
                flow = Flow(server)
                settings = {"attention": next(backends), "decoder": "stock" if run == "stock" else "auto"}
                vlm = flow.add("FoveaLoadModel", model=f"soak/{family}", precision=precision, **settings)
                images = flow.add("NeighbourImages", count=3 if run == "batch" else 1)
                asked = flow.ask(vlm, images=images, seed=next(seeds), max_tokens=4000 if run == "cancelled" else 6)
                if run == "cancelled":
                    assert flow.follow(cancel_at=lambda live: live["node"] == "3")[1].cancelled
                else:
                    flow.run()
                    report = flow.report(asked)
                    if (report["decoder"] == "stock") != (run == "stock"):
                        fallbacks.append((family, precision, report["notes"]))
                    texts.append(flow.shown(asked))
        answers.append(texts)
        server.fetch("/history", {"clear": True})
        memory.append(server.ask("/neighbour/memory"))
        print(f"Round {len(memory)}: {memory[-1]}", flush=True)
    assert not fallbacks, fallbacks[0]
    assert all(texts == answers[0] for texts in answers), answers
    return memory
