"""What Fovea takes from huggingface-hub beyond its top-level names and its errors."""

from huggingface_hub import constants as constants  # HF_HUB_CACHE and HF_HUB_DOWNLOAD_TIMEOUT
from huggingface_hub.utils import build_hf_headers as build_hf_headers
from huggingface_hub.utils import httpx as httpx  # httpx2 in newer versions, with its own exceptions
