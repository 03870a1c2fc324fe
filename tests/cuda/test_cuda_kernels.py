"""Every GPU kernel against the reference interpreter."""

from unittest.mock import Mock

import numpy as np
import pytest

import oarlock
from benchmarks import text, zoo
from tests.cuda.cases import CASES, LOOPS, PRODUCTS


@pytest.mark.parametrize("name", CASES)
def test_float32_on_the_kernel_that_the_case_is_for(name, driver, monkeypatch):
    monkeypatch.setenv("OARLOCK_GUARD_PAGES", "after")
    monkeypatch.setattr(driver, "load", load := Mock(wraps=driver.load))
    CASES[name].check()
    assert CASES[name].algorithm in " then ".join(call.args[0].work.algorithm for call in load.call_args_list)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_float32_on_the_kernel_that_the_gpu_calls_for(name, whole_driver):
    CASES[name].check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_half_precision_products(name, dtype, driver):
    PRODUCTS[name].check(dtype)


@pytest.mark.parametrize("dtype", ["float64", "int8", "int64"])
@pytest.mark.parametrize("name", ["odd sizes", "parts of the sum", "both transposed"])
def test_other_products(name, dtype, driver):
    PRODUCTS[name].check(dtype)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float64"])
@pytest.mark.parametrize("name", LOOPS)
def test_loops_in_other_dtypes(name, dtype, driver):
    LOOPS[name].check(dtype)


def check_against_the_cpu(name, *batches):
    on_gpu, on_cpu = (oarlock.load(zoo.path(name), target=target) for target in ("cuda", "cpu"))
    for x in batches:
        expected = on_cpu(x)
        assert np.linalg.norm(on_gpu(x) - expected) <= 1e-4 * np.linalg.norm(expected)


def test_the_text_direction_classifier(driver):
    x = text.line_batch(2, 96)[0]
    x[1] = x[1, :, ::-1, ::-1]
    check_against_the_cpu("cls", x)


@pytest.mark.slow
def test_the_text_detector_on_a_small_page(whole_driver):
    check_against_the_cpu("v4-det", text.page_batch(1, 64, 96))


@pytest.mark.gpu
def test_the_text_detector():
    check_against_the_cpu("v4-det", text.page_batch(), text.page_batch(2, 96, 160))


@pytest.mark.gpu
def test_the_text_recogniser():
    check_against_the_cpu("v4-rec", text.line_batch(1)[0], text.line_batch(6, 328)[0])
