"""Find the speech in a recording as it plays: python examples/detect_speech.py MODEL FILE.wav

MODEL is silero_vad.onnx, from the package silero-vad.
"""

import sys
from collections.abc import Iterator

import numpy as np
import soundfile

import emery

RATE, CHUNK, CONTEXT = 16_000, 512, 64  # Each call takes 32 ms, and 4 ms of context.
START_THRESHOLD, END_THRESHOLD, MIN_PAUSE_SECONDS = 0.5, 0.35, 0.25


def chunks(path: str) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each chunk's end time in seconds, and its samples in mono at the model's rate."""
    with soundfile.SoundFile(path) as sound:
        length = round(CHUNK * sound.samplerate / RATE)
        positions = np.arange(CHUNK) * length / CHUNK
        for block in sound.blocks(length, always_2d=True, fill_value=0):
            samples = np.interp(positions, np.arange(length), block.mean(axis=1))
            yield sound.tell() / sound.samplerate, samples.astype(np.float32)


if len(sys.argv) != 3:
    sys.exit(__doc__)
detector = emery.load(sys.argv[1]).state(carry={"stateN": "state"})
window = np.zeros(CONTEXT, np.float32)
start, last_spoken = None, 0.0
for now, chunk in chunks(sys.argv[2]):
    window = np.concatenate([window[-CONTEXT:], chunk])
    probability = detector.run({"input": window[None], "sr": RATE})["output"].item()
    if probability > (START_THRESHOLD if start is None else END_THRESHOLD):
        if start is None:
            start = max(now - CHUNK / RATE, 0)
        last_spoken = now
    elif start is not None and now - last_spoken > MIN_PAUSE_SECONDS:
        print(f"speech from {start:.2f} s to {last_spoken:.2f} s", flush=True)
        start = None
if start is not None:
    print(f"speech from {start:.2f} s to {last_spoken:.2f} s")
