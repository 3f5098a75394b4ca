"""Whether the installed Triton can load a Gluon kernel. This file needs no Triton."""

from functools import cache
from importlib import import_module


@cache
def gluon_problem(module: str) -> str | None:
    try:
        import_module(f".{module}", __package__)
    except Exception as error:  # Gluon is experimental: a release may lack it, or change what the layouts take
        return f"this Triton's Gluon cannot load the kernel ({type(error).__name__}: {error})"
    return None
