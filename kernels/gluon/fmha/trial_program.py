"""The child process of `trial.py`. It ends with status 0 if every call gave the reference's result."""

import faulthandler
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

_HANG_SECONDS = 10


def main(path: list[str], device: str, dtype: str, dim: int) -> None:
    sys.path[:] = path
    import torch

    # The pack's name depends on its folder, so the child gives it one.
    sys.modules["fovea_on_trial"] = pack = ModuleType("fovea_on_trial")
    pack.__path__ = [str(Path(__file__).parents[3])]
    kernel, reference = (
        import_module(f"fovea_on_trial.kernels.{name}") for name in ("gluon.fmha.attention", "reference.attention")
    )
    torch.cuda.set_device(device)
    ragged = torch.tensor([[0, 0], [5, 700], [650, 651]], dtype=torch.int32, device=device)
    # One tile, two, three, several laps of the rings, more programs than processors, and rows that see nothing.
    calls = [(9, keys, reference.Mask()) for keys in (1, 100, 150, 300, 1100)]
    calls += [(2500, 2500, reference.Mask("top_left"))]
    calls += [(300, 700, reference.Mask(spans=ragged.repeat_interleave(100, 0)[None]))]
    for queries, keys, mask in calls:
        q, k, v = (
            torch.randn(1, *sizes, dim, device=device, dtype=getattr(torch, dtype))
            for sizes in ((8, queries), (2, keys), (2, keys))
        )
        found = kernel.attention(q, k, v, dim**-0.5, mask, None, None)
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()
        expected = reference.attention(q.float(), k.float(), v.float(), dim**-0.5, mask, None, None)
        if not (found - expected).norm() <= 0.01 * expected.norm():
            sys.exit(f"its result for {queries} queries and {keys} keys was wrong")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
