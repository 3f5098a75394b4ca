"""The smallest kernel: proof that Triton compiles and launches."""

import torch
import triton
import triton.language as tl


@triton.jit
def _count(out: tl.tensor) -> None:
    index = tl.arange(0, 32)
    tl.store(out + index, index)


def launch_probe(device: torch.device) -> None:
    out = torch.zeros(32, dtype=torch.int32, device=device)
    with torch.cuda.device(device):
        _count[(1,)](out)
    if out.tolist() != list(range(32)):
        raise RuntimeError("a trivial kernel gave wrong numbers")
