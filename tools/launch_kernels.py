"""Launches kernels on small, awkward shapes, for compute-sanitizer to watch."""

import argparse

import torch

from workbench.pack import load_pack


def main() -> None:
    load_pack()
    from fovea_vlm.kernels.dispatch import triton_namesake
    from fovea_vlm.kernels.profiles.attention_tiles import fmha_profile, vision_profile
    from fovea_vlm.kernels.profiles.gpu import describe
    from fovea_vlm.kernels.triton import attention, attention_int8, rope
    from workbench.attention_cases import MASKS, SPAN_MASKS, Cases
    from workbench.kernel_samples import MODULES, samples_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["exact", "int8", *MODULES, "overrun"], help="overrun is a planted fault")
    work = parser.parse_args().work
    cases, gpu = Cases(0, "cuda", torch.bfloat16), describe(torch.device("cuda"))
    if work in MODULES:
        for reference, arguments in samples_of(work, "cuda", torch.bfloat16):
            triton_namesake(reference)(*arguments)
    elif work == "overrun":
        q, k, cos, sin = cases.rope(3, 4, 4, 72, 72, "once")
        rope.qk_rope(q, k, cos[:2].clone(), sin, "half", "once", q.clone(), k.clone())
    else:
        launch = (attention if work == "exact" else attention_int8).attention
        for profile, heads, masks in ((vision_profile, (4, 4, 72), MASKS), (fmha_profile, (16, 1, 512), SPAN_MASKS)):
            for kind in masks:
                launch(*cases.attention(kind, *heads, 150), None, profile(gpu))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
