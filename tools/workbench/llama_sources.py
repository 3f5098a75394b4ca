"""llama.cpp's sources, less the CUDA kernels that Qwen3-VL-8B never runs on an H100 in 16 bits or Q4_K_M.

The kernels that stay, and the rules that choose among them, are untouched. A call of any other one aborts.
"""

import re
import shutil
from pathlib import Path

_NEEDED = """
    CMakeLists.txt LICENSE cmake common include licenses scripts/ui-assets.cmake src tools vendor
    ui/apps/chat/CMakeLists.txt ui/apps/chat/*.in
    ggml/CMakeLists.txt ggml/*.in ggml/cmake ggml/include ggml/src/*.* ggml/src/ggml-cpu ggml/src/ggml-cuda
"""
_UNREAD = shutil.ignore_patterns("*.md", "*.py", "*.png", "*.jpeg", "*.jpg", "*.mp3", "*.mp4", "*.wav", "tests")
_TYPES = "Q4_K|Q6_K"  # all that Q4_K_M holds at this model's widths
_HEAD_DIMS = "72|128"  # the vision encoder's and the decoder's
_GROUPS = "[14]"  # how many query heads share a KV head in those two
_CALLS = {
    "mmf.cu": r"mul_mat_f_switch_rows_per_block<(?!half2)",
    "mmvf.cu": r"const (?!float|half)\w+ \* src0_d = [^;]*;\s*mul_mat_vec_f_cuda\(",
    "mmq.cu": rf"mul_mat_q_case<GGML_TYPE_(?!{_TYPES})",
    "mmq-few.cu": rf"launch_mul_mat_q_few_switch_ncg<GGML_TYPE_(?!{_TYPES})",
    "mmvq.cu": rf"mul_mat_vec_q_switch_ncols_dst<GGML_TYPE_(?!{_TYPES})",
    "fattn.cu": rf"ggml_cuda_flash_attn_ext_mma_f16_switch_ncols[12]<( *(?!{_HEAD_DIMS})\d|DKQ, DV, (?!{_GROUPS}>))",
    "fattn-tile.cu": r"ggml_cuda_flash_attn_ext_tile_case< *\d",  # for GPUs without tensor cores
}
_INSTANCES = [
    r"    DECL_MMF_CASE_HELPER\((?!half2)",
    rf"DECL_MMQ_CASE\w*\(GGML_TYPE_(?!{_TYPES})",
    rf"DECL_FATTN_MMA_F16_CASE\((?!({_HEAD_DIMS}), \d+, \d+, {_GROUPS}\))",
    r"DECL_FATTN_TILE_CASE",
]


def copy_needed(source: Path, copy: Path) -> None:
    for path in (path for pattern in _NEEDED.split() for path in source.glob(pattern)):
        target = copy / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, ignore=_UNREAD)
        else:
            shutil.copy2(path, target)
    _leave_out_kernels(copy / "ggml" / "src" / "ggml-cuda")


def _leave_out_kernels(cuda: Path) -> None:
    for name, call in _CALLS.items():
        text = (cuda / name).read_text(encoding="utf-8")
        text = re.sub(rf"{call}[^;]*;", 'GGML_ABORT("this kernel was left out of the build");', text)
        (cuda / name).write_text(text, encoding="utf-8")
    unused = "|".join(rf"^{start}.*\n" for start in _INSTANCES)
    for file in (cuda / "mmf.cuh", *cuda.glob("template-instances/*.cu")):
        text = re.sub(unused, "", file.read_text(encoding="utf-8"), flags=re.MULTILINE)
        if "DECL_" in text:
            file.write_text(text, encoding="utf-8")
        else:
            file.unlink()
