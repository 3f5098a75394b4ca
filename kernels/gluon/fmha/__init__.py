"""The warp-specialised design of `blackwell_fmha`: one warp loads K and V, and others multiply and do the softmax."""
