"""Transcribe speech with Whisper: python examples/transcribe.py FILE.wav

Needs the extra `examples`. The first run downloads the model (150 MB).
"""

import sys

import numpy as np
import soundfile
from tokenizers import Tokenizer

import emery

REPOSITORY = "Xenova/whisper-tiny"
RATE, SAMPLES, WINDOW, HOP, MAX_TOKENS = 16_000, 30 * 16_000, 400, 160, 440


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Whisper's input for 30 seconds: 80 bands on Slaney's mel scale, which is linear to 1 kHz."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    padded = np.pad(np.pad(samples, (0, SAMPLES - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    bands = np.log10((triangles * 2 / (high - low) @ power.T).clip(1e-10))
    return (bands.clip(bands.max() - 8)[None] / 4 + 1).astype(np.float32)


if len(sys.argv) != 2:
    sys.exit(__doc__)
sound, rate = soundfile.read(sys.argv[1], always_2d=True)
if not (length := len(sound) * RATE // rate):
    sys.exit("the recording is empty")
sound = np.fft.irfft(np.fft.rfft(sound.mean(axis=1)), length) * RATE / rate  # Resamples it.
encoder = emery.load(f"hf://{REPOSITORY}/onnx/encoder_model.onnx", outputs=["last_hidden_state"])
decoder = emery.load(f"hf://{REPOSITORY}/onnx/decoder_model_merged.onnx").state()
tokenizer = Tokenizer.from_pretrained(REPOSITORY)
if hasattr(tokenizer, "compile"):  # As it has from release 1.0.
    tokenizer = tokenizer.compile()
start, transcribe, no_times, end = (
    tokenizer.token_to_id(f"<|{name}|>")
    for name in ("startoftranscript", "transcribe", "notimestamps", "endoftext")
)


def predict(token: int) -> int:
    """Give the decoder a token, and return the likeliest next one. Its state holds the rest."""
    logits = decoder.run({"input_ids": [[token]], "encoder_hidden_states": encoded})["logits"]
    return int(logits[0, -1].argmax())


for offset in range(0, len(sound), SAMPLES):
    encoded = encoder(log_mel(sound[offset : offset + SAMPLES]))
    decoder.reset()
    language = predict(start)
    if not start < language < transcribe:  # The model hears no speech.
        continue
    *_, token = map(predict, (language, transcribe, no_times))
    text = []
    while token != end and len(text) < MAX_TOKENS:
        text.append(token)
        token = predict(token)
    print(tokenizer.decode(text, skip_special_tokens=True).strip(), flush=True)
