"""A path as people paste it."""

import re

from ...errors import FoveaError
from ...printable import printable

_PASTED_AROUND = " \t\r\n\xa0\ufeff\u202a\u202c"  # Windows' Properties dialog adds the last two, which are invisible


def typed_path(role: str, typed: object) -> str:
    """`role` is what the path should lead to."""
    name = re.sub(r"^(['\"])(.*)\1$", r"\2", str(typed).strip(_PASTED_AROUND))
    if printable(name, "") != name or re.search("[\ud800-\udfff]", name):
        raise FoveaError(f"The {role} {name!r} has an invisible character in its name. Type it again.")
    return name
