"""Find the speech in a recording as it plays: python examples/detect_speech.py MODEL FILE.wav

MODEL is silero_vad.onnx, from the package silero-vad.
"""

import sys
from collections.abc import Iterator

import numpy as np
import soundfile

import emery

RATE, CHUNK, CONTEXT = 16_000, 512, 64  # The model hears 32 ms, after the 4 ms before them.
BEGINS_ABOVE, ENDS_BELOW, LEAST_PAUSE_SECONDS = 0.5, 0.35, 0.25


def chunks(path: str) -> Iterator[tuple[float, np.ndarray]]:
    """Each one's end in seconds, and its samples in one channel at the model's rate."""
    with soundfile.SoundFile(path) as sound:
        length = round(CHUNK * sound.samplerate / RATE)
        places = np.arange(CHUNK) * length / CHUNK
        for block in sound.blocks(length, always_2d=True, fill_value=0):
            samples = np.interp(places, np.arange(length), block.mean(axis=1))
            yield sound.tell() / sound.samplerate, samples.astype(np.float32)


if len(sys.argv) != 3:
    sys.exit(__doc__)
detector = emery.load(sys.argv[1]).state(carry={"stateN": "state"})
heard = np.zeros(CONTEXT, np.float32)
began, last_spoken = None, 0.0
for now, chunk in chunks(sys.argv[2]):
    heard = np.concatenate([heard[-CONTEXT:], chunk])
    likelihood = detector.run({"input": heard[None], "sr": RATE})["output"].item()
    if likelihood > (BEGINS_ABOVE if began is None else ENDS_BELOW):
        began, last_spoken = max(now - CHUNK / RATE, 0) if began is None else began, now
    elif began is not None and now - last_spoken > LEAST_PAUSE_SECONDS:
        print(f"speech from {began:.2f} s to {last_spoken:.2f} s", flush=True)
        began = None
if began is not None:
    print(f"speech from {began:.2f} s to {last_spoken:.2f} s")
