"""One file a model family: all that sets it apart."""
