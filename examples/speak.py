"""Speak a sentence into a WAV file with a Piper voice: `python examples/speak.py hello.wav "Hello there."`.

Needs the `hub` extra for the stock voice, and the espeak-ng program to turn spelling into phonemes.
Without a sentence it speaks one whose phonemes are written below, and needs no espeak-ng.
"""

import json
import shutil
import subprocess
import wave
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import oarlock

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ROW_YOUR_BOAT = "ɹˈoʊ jʊɹ bˈoʊt dʒˈɛntli dˌaʊn ðə stɹˈiːm."


def stock_voice() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", VOICE))


def phonemes_of(sentence: str, language: str) -> str:
    if not shutil.which("espeak-ng"):
        raise typer.BadParameter("install espeak-ng to speak a sentence of your own")
    command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
    clauses = subprocess.run(
        command, input=sentence, capture_output=True, encoding="utf-8", check=True
    ).stdout
    return ", ".join(clause.strip() for clause in clauses.strip().splitlines()) + "."


def speak(model: oarlock.Model, config: dict, phonemes: str) -> np.ndarray:
    """The samples of the speech. Piper reads "^" first, "$" last, and a pad "_" between any two symbols."""
    numbers, style = config["phoneme_id_map"], config["inference"]
    symbols = "_".join(["^", *(phoneme for phoneme in phonemes if phoneme in numbers), "$"])
    ids = np.array([[number for symbol in symbols for number in numbers[symbol]]], np.int64)
    scales = np.array([style["noise_scale"], style["length_scale"], style["noise_w"]], np.float32)
    return model(ids, np.array([ids.size], np.int64), scales).ravel()


def main(
    output: Path,
    sentence: Annotated[str | None, typer.Argument()] = None,
    voice: Annotated[Path | None, typer.Option(help="An .onnx file, with its .onnx.json beside it.")] = None,
) -> None:
    voice = voice or stock_voice()
    config = json.loads(Path(f"{voice}.json").read_bytes())
    phonemes = phonemes_of(sentence, config["espeak"]["voice"]) if sentence else ROW_YOUR_BOAT
    samples, rate = speak(oarlock.load(voice), config, phonemes), config["audio"]["sample_rate"]
    with wave.open(str(output), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))  # one channel of 16 bits, not compressed
        file.writeframes((32767 * samples.clip(-1, 1)).astype(np.int16).tobytes())
    print(f"Wrote {samples.size / rate:.1f} s of speech to {output}")


if __name__ == "__main__":
    typer.run(main)
