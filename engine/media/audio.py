"""audio as the model hears it: one channel, at the model's rate."""

import numpy as np

from ...errors import FoveaError
from ..request import Audio

SHORTEST_SECONDS = 0.1


def as_heard(audio: Audio, rate: int, longest_seconds: float) -> np.ndarray:
    channels, length = audio.samples.shape
    seconds = length / audio.rate
    if not channels or seconds < SHORTEST_SECONDS:
        raise FoveaError(f"The audio is shorter than {SHORTEST_SECONDS} s. Its samples must be (channels, samples).")
    if seconds > longest_seconds:
        raise FoveaError(f"The audio lasts {seconds:.2f} s, and this model hears {longest_seconds:g} s. Trim it.")
    if not isinstance(audio.samples, np.ndarray) or audio.samples.dtype.kind != "f":
        raise FoveaError("The samples of audio must be a numpy array of floats, from -1 to 1.")
    mono = audio.samples.mean(axis=0, dtype=np.float32)
    if not np.isfinite(mono).all():
        raise FoveaError("The audio holds NaN or infinite samples. Check the node that made it.")
    if audio.rate == rate:
        return mono
    import av

    frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
    frame.sample_rate = round(audio.rate)
    resampler = av.AudioResampler("flt", "mono", rate)
    parts = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([part.to_ndarray()[0] for part in parts])
