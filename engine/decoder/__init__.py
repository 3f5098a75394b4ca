"""One step for any tokens, over loaded weights. Knows nothing of transformers."""
