"""The same as in pyproject.toml. A pack in custom_nodes is not installed, so it has no metadata to ask."""

VERSION = "1.1.0"
