"""The three PP-OCRv4 models on rendered text, against Paddle with its passes off."""

import functools

import pytest

import oarlock
from benchmarks import text, zoo
from tests.paddle_frontend.oracle import predictor, relative_error


@functools.cache
def engines(name):
    return oarlock.load(zoo.path(name)), predictor(zoo.path(name))


def checked(name, x):
    ours, paddles = engines(name)
    y = ours(x)
    assert relative_error(y, paddles({"x": x})[0]) < 1e-4
    return y


@pytest.mark.parametrize(("batch", "height", "width"), [(1, 160, 320), (3, 96, 224), (1, 63, 255)])
def test_the_detector(batch, height, width):
    assert checked("v4-det", text.page_batch(batch, height, width)).max() > 0.9


@pytest.mark.parametrize(("batch", "width"), [(1, 320), (4, 200), (2, 451)])
def test_the_recogniser_reads_the_words(batch, width):
    x, phrases = text.line_batch(batch, width)
    alphabet = zoo.v4_alphabet().read_text(encoding="utf-8").splitlines()
    read = text.decode(checked("v4-rec", x), alphabet)
    assert [line.replace(" ", "") for line in read] == [line.replace(" ", "") for line in phrases]


@pytest.mark.parametrize(("batch", "width"), [(1, 192), (6, 192), (2, 301)])
def test_the_classifier_tells_which_way_is_up(batch, width):
    x, _ = text.line_batch(batch, width)
    assert (checked("cls", x).argmax(1) == 0).all()
    assert (checked("cls", x[:, :, ::-1, ::-1]).argmax(1) == 1).all()


def test_an_input_lower_than_the_classifiers_pooling_window_still_has_one():
    checked("cls", text.line_batch(2, 192)[0][:, :, 8:40])
