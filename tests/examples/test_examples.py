"""The examples, run as a user runs them."""

import os
import re
import subprocess
import sys
import wave

import numpy as np
import pytest
from PIL import Image

from benchmarks import zoo
from tests.environments import REPOSITORY


def example(name, *arguments, **variables):
    command = [sys.executable, REPOSITORY / "examples" / name, *arguments]
    return subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_the_upscaler_is_small_and_beats_bicubic_interpolation(tmp_path):
    assert sum(file.stat().st_size for file in (REPOSITORY / "examples" / "upscaler").iterdir()) < 300_000
    decibels = dict(re.findall(r"(\w+): ([\d.]+) dB", example("upscale.py", tmp_path / "new" / "sheet.png")))
    assert float(decibels["Oarlock"]) > float(decibels["Bicubic"]) + 3
    assert Image.open(tmp_path / "new" / "sheet.png").width > 1000


@pytest.mark.slow
def test_the_verse_is_read():
    assert example("read_text.py").splitlines() == [
        "Row, row, row your boat",
        "Gently down the stream",
        "Life is but a dream",
    ]


@pytest.mark.slow
def test_piper_speaks(tmp_path):
    example("speak.py", tmp_path / "row.wav", "--voice", zoo.path("piper"))
    with wave.open(str(tmp_path / "row.wav")) as file:
        samples, rate = np.frombuffer(file.readframes(-1), np.int16) / 32767, file.getframerate()
    assert 1.5 < samples.size / rate < 5
    power = np.abs(np.fft.rfft(samples)) ** 2
    hertz = np.fft.rfftfreq(samples.size, 1 / rate)
    assert samples.std() > 0.01
    assert power[(hertz > 100) & (hertz < 4000)].sum() > 0.8 * power.sum()  # white noise has a third there


@pytest.mark.slow
def test_whisper_hears_what_piper_says(tmp_path):
    example("speak.py", tmp_path / "row.wav", "--voice", zoo.path("piper"))
    heard = example("transcribe.py", zoo.path("whisper-decoder").parent, tmp_path / "row.wav")
    words = set(re.findall(r"\w+", heard.lower()))  # Piper says it a little differently each time
    assert len(words & {"row", "your", "boat", "gently", "down", "the", "stream"}) >= 4


@pytest.mark.slow
def test_a_bad_picture_does_not_lose_the_ray_job(tmp_path, rng):
    pictures, results = tmp_path / "pictures", tmp_path / "results"
    pictures.mkdir()
    for side in range(20, 26):
        Image.fromarray(rng.integers(0, 256, (side, 30, 3), np.uint8)).save(pictures / f"{side}.png")
    (pictures / "22.png").write_bytes((pictures / "22.png").read_bytes()[:100])

    # Even with usage statistics off, Ray calls the clouds' metadata servers unless this file exists.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = dict(HOME=str(tmp_path), RAY_ADDRESS="local", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    printed = example("upscale_on_ray.py", pictures, results, **on_loopback)
    assert "Skipped 22.png" in printed
    assert "Upscaled 5 of 6" in printed
    sizes = {file.name: Image.open(file).size for file in results.iterdir()}
    assert sizes == {f"{side}.png.png": (60, 2 * side) for side in (20, 21, 23, 24, 25)}
