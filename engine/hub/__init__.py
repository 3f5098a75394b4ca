"""The catalogue, folders on disk and downloads."""
