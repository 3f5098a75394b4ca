"""The values of `attention`. They are the same on every machine, so that workflows travel."""

CHOICES = ("auto", "sdpa", "sage", "rdna4_h72", "blackwell_fmha", "eager")
