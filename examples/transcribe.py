"""Transcribe English speech with Whisper: `python examples/transcribe.py whisper speech.wav`.

The folder is what `optimum-cli export onnx --model openai/whisper-tiny whisper` writes. The file holds 16-bit
samples, and its first 30 seconds are heard.
"""

import json
import wave
from pathlib import Path

import numpy as np
import typer

import oarlock

RATE, WINDOW, HOP, FRAMES = 16000, 400, 160, 3000
PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
MOST_TOKENS = 440


def samples_of(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise typer.BadParameter("the samples must have 16 bits")
        rate, channels = file.getframerate(), file.getnchannels()
        sound = np.frombuffer(file.readframes(30 * rate), np.int16).reshape(-1, channels).mean(1) / 32768
    length = len(sound) * RATE // rate
    return np.fft.irfft(np.fft.rfft(sound), length) * length / len(sound)


def spectrogram(sound: np.ndarray, bands: int) -> np.ndarray:
    """Log power in triangular bands, which are evenly spaced up to 1 kHz and then widen: Slaney's mels."""
    padded = np.pad(np.pad(sound, (0, FRAMES * HOP - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[: FRAMES * HOP : HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bands)
    ]
    logs = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(logs, logs.max() - 8) / 4 + 1).astype(np.float32)[None]


def text_of(pieces: list[str]) -> str:
    """The vocabulary spells each byte that cannot be printed as a character from 256 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return "".join(pieces).translate(dict(enumerate(hidden, 256))).encode("latin-1").decode(errors="replace")


def main(folder: Path, speech: Path) -> None:
    encoder = oarlock.load(folder / "encoder_model.onnx")
    decoder = oarlock.load(folder / "decoder_model_merged.onnx").stream()
    words, marks = (json.loads((folder / name).read_bytes()) for name in ("vocab.json", "added_tokens.json"))
    pieces, end = {number: piece for piece, number in words.items()}, (words | marks)["<|endoftext|>"]

    heard = encoder(spectrogram(samples_of(speech), encoder.inputs[0].shape[1]))
    tokens, said = [marks[mark] for mark in PROMPT], []
    while len(said) < MOST_TOKENS:
        (logits,) = decoder.run({"input_ids": [tokens], "encoder_hidden_states": heard})
        tokens = [logits[0, -1, : end + 1].argmax()]
        if tokens == [end]:
            break
        said.append(pieces[tokens[0]])
    print(text_of(said).strip())


if __name__ == "__main__":
    typer.run(main)
