"""Launches the warp-specialised kernel under Triton's race and deadlock checker, which fails the process."""

import argparse
import os

import torch

from workbench.pack import load_pack

os.environ.update(TRITON_INSTRUMENTATION_MODE="consan", CUDA_LAUNCH_BLOCKING="1")


def main() -> None:
    load_pack()
    import triton

    from fovea_vlm.kernels.gluon.fmha import attention, blackwell, hopper
    from fovea_vlm.kernels.profiles.attention_tiles import fmha_profile
    from fovea_vlm.kernels.profiles.gpu import describe
    from fovea_vlm.kernels.reference.attention import Mask
    from workbench.attention_cases import Cases, error, exact
    from workbench.planted_race import sleep_until_tile

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dim", type=int, choices=[128, 256])
    parser.add_argument("--planted", action="store_true", help="with a sleep in place of a wait, which it must find")
    arguments = parser.parse_args()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    if arguments.planted:
        hopper.await_tile = blackwell.await_tile = sleep_until_tile
    cases, profile = Cases(0, "cuda", torch.bfloat16), fmha_profile(describe(torch.device("cuda", 0)))
    for keys in [9] if arguments.planted else [9, 200, 700]:
        q, k, v = (cases.heads(1, *sizes, arguments.dim) for sizes in ((4, 40), (1, keys), (1, keys)))
        call = q, k, v, arguments.dim**-0.5, Mask("bottom_right"), None
        if not error(attention.attention(*call, profile), exact(*call)) < 4e-3:
            raise SystemExit(f"The result for {keys} keys is wrong")


if __name__ == "__main__":
    main()
