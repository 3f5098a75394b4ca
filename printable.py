"""Makes a model's answer or a file's name safe to show in a terminal or a log."""

import re

# Control characters move the cursor or retitle the window, and the last two ranges reverse the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "\n\t") -> str:
    """The escapes are JSON's, so that a JSON answer still means the same."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else f"\\u{ord(found[0]):04x}", text)
