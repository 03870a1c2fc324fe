"""The real OCR packages read a rendered page on Oarlock, and get the same text as on ONNX Runtime."""

import base64
import json
import shutil
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import oarlock
from benchmarks import text, zoo
from tests.cli.support import save_model
from tests.environments import REPOSITORY, environment, pip_install, run
from tests.runtime.models import in_new_process

V4 = {"Det": "v4-det", "Cls": "cls", "Rec": "v4-rec"}


@pytest.fixture
def page(tmp_path):
    """A picture's path, and the lines on it."""
    picture, lines = text.page(320, 480)
    picture.save(tmp_path / "page.png")
    return tmp_path / "page.png", lines


def read(package, engine, picture, settings, python=sys.executable):
    command = [
        python,
        Path(__file__).with_name("read_page.py"),
        package,
        engine,
        picture,
        json.dumps(settings),
    ]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def letters(lines):
    """PP-OCRv4 loses some spaces, on any engine."""
    return [line.replace(" ", "") for line in lines]


def test_rapidocr_with_its_default_models(page):
    picture, lines = page
    assert read("rapidocr", "oarlock", picture, {}) == read("rapidocr", "onnxruntime", picture, {}) == lines


@pytest.mark.slow
def test_rapidocr_with_paddle_models(page, tmp_path):
    """The detector is a stock model, found where RapidOCR keeps its downloads. The others are the user's."""
    picture, lines = page
    shutil.copytree(zoo.path("v4-det"), tmp_path / "ch_PP-OCRv4_det_mobile")
    settings = {
        "Global.model_root_dir": str(tmp_path),
        **{f"{stage}.engine_type": "paddle" for stage in V4},
        "Det.ocr_version": "PP-OCRv4",
        "Det.model_type": "mobile",
        "Cls.model_dir": str(zoo.path("cls")),
        "Rec.model_dir": str(zoo.path("v4-rec")),
        "Rec.rec_keys_path": str(zoo.v4_alphabet()),
    }
    ours = read("rapidocr", "oarlock", picture, settings)
    as_onnx = {f"{stage}.model_path": str(zoo.path(model, "onnx")) for stage, model in V4.items()}
    assert ours == read("rapidocr", "onnxruntime", picture, as_onnx)
    assert letters(ours) == letters(lines)


DEVICES = {  # RapidOCR's settings, whether there is a GPU, the keywords of use_in, and the target
    "the default": ({}, True, {}, "cpu"),
    "use_cuda": ({"use_cuda": True}, True, {}, "cuda:0"),
    "no GPU": ({"use_cuda": True}, False, {}, "cpu"),
    "another GPU": ({"use_cuda": True, "cuda_ep_cfg": {"device_id": 1}}, True, {}, "cuda:1"),
    "a keyword wins": ({"use_cuda": True}, True, {"target": "cpu"}, "cpu"),
}


@pytest.mark.parametrize("case", DEVICES)
def test_rapidocr_chooses_the_device(case, monkeypatch):
    from oarlock.driver.cuda import nvidia
    from oarlock.integrations import rapidocr as plug

    settings, has_gpu, keywords, target = DEVICES[case]
    monkeypatch.setattr(
        nvidia, "shared_driver", Mock(side_effect=None if has_gpu else oarlock.OarlockError("none"))
    )
    monkeypatch.setattr(plug, "load", lambda path, threads, target="cpu": target)
    config = Mock(engine_type=Mock(value="onnxruntime"), engine_cfg=settings)
    assert plug.OarlockSession(config, keywords).model == target


REFUSALS = {  # the package, its installed version, and part of the message
    "another package": ("tesseract", "5.0", "choose from rapidocr, paddlex, paddleocr"),
    "not installed": ("paddlex", None, "paddlex is not installed"),
    "too old": ("paddleocr", "2.10.0", "does not plug into paddleocr 2.10.0"),
    "an older minor release": ("rapidocr", "3.9.2", 'pip install "rapidocr>=3.10,<4"'),
    "too new": ("rapidocr", "4.0rc1", "does not plug into rapidocr 4.0rc1"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_does_not_fit_is_refused(case, monkeypatch):
    package, installed, message = REFUSALS[case]

    def version(name):
        if installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(oarlock.OarlockError, match=message):
        oarlock.use_in(package)


MISTYPED = {
    "did you mean threads": dict(thread=2),
    "choose from threads, precision": dict(device="cpu"),
    "precision must be one of": dict(precision="bf61"),
    "threads must be a positive integer": dict(threads="2"),
}


@pytest.mark.parametrize("package", ["onnxruntime", "rapidocr"])
@pytest.mark.parametrize("message", MISTYPED)
def test_a_mistyped_option_is_refused_at_once(package, message):
    with pytest.raises(oarlock.OarlockError, match=message):
        oarlock.use_in(package, **MISTYPED[message])


@pytest.mark.parametrize("is_installed", [True, False])
def test_onnxruntime_is_replaced(is_installed, tmp_path):
    def program(model, is_installed):
        import logging
        import sys
        from importlib import metadata, util

        logging.basicConfig(stream=sys.stdout)
        if is_installed:
            import onnxruntime

            globals().update(InferenceSession=onnxruntime.InferenceSession)  # imported before the call
        else:
            sys.modules["onnxruntime"] = None
        for threads in 2, 1:
            oarlock.use_in("onnxruntime", threads=threads)
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

        session = globals().get("InferenceSession", onnxruntime.InferenceSession)(model)
        assert isinstance(session, onnxruntime.InferenceSession)
        assert session.oarlock_model._variants._options.threads == 1
        assert util.find_spec("onnxruntime") and metadata.version("onnxruntime")
        assert hasattr(onnxruntime, "ModelCompiler") == is_installed
        try:
            session.run(["z"], {"x": [1, 2]})
        except InvalidArgument:
            print(session.run(["y"], {"x": [1, 2]})[0])

    model = save_model(tmp_path, "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert in_new_process(program, str(model), is_installed).splitlines() == [
        "WARNING:oarlock:Oarlock runs the models of onnxruntime",
        "[-1. -2.]",
    ]


@pytest.fixture(scope="module")
def paddleocr_python(tmp_path_factory):
    """An environment with PaddleOCR and Oarlock, and with neither Paddle nor ONNX Runtime."""
    python = environment(tmp_path_factory.mktemp("paddleocr"))
    pip_install(python, "paddleocr==3.8.0", "paddlex[serving]==3.8.0", REPOSITORY)
    return python


def paddlex_folder(folder, name, model, format, **config):
    """A model as PaddleX ships it, with an inference.yml (JSON is YAML too)."""
    if format == "onnx":
        folder.mkdir(parents=True)
        shutil.copy(zoo.path(model, format), folder / "inference.onnx")
    else:
        shutil.copytree(zoo.path(model, format), folder)
    (folder / "inference.yml").write_text(json.dumps({"Global": {"model_name": name}, **config}))
    return name, str(folder)


def paddlex_settings(package, format, folder):
    decode = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
    resize = {"DetResizeForTest": {"resize_long": 960}}
    detector = paddlex_folder(
        folder / "det",
        "PP-OCRv4_mobile_det",
        "v4-det",
        format,
        PreProcess={
            "transform_ops": [decode, resize, {"NormalizeImage": {"order": "hwc"}}, {"ToCHWImage": None}]
        },
        PostProcess={"name": "DBPostProcess", "thresh": 0.3, "box_thresh": 0.6, "unclip_ratio": 1.5},
    )
    alphabet = zoo.v4_alphabet().read_text(encoding="utf-8").splitlines()
    recogniser = paddlex_folder(
        folder / "rec",
        "PP-OCRv4_mobile_rec",
        "v4-rec",
        format,
        PreProcess={"transform_ops": [decode, {"RecResizeImg": {"image_shape": [3, 48, 320]}}]},
        PostProcess={"name": "CTCLabelDecode", "character_dict": alphabet},
    )
    common = {"use_textline_orientation": False, **({"engine": "onnxruntime"} if format == "onnx" else {})}
    keys = ("model_name", "model_dir")
    if package == "paddlex":
        modules = {"TextDetection": dict(zip(keys, detector)), "TextRecognition": dict(zip(keys, recogniser))}
        return dict(
            common, pipeline_name="OCR", text_type="general", use_doc_preprocessor=False, SubModules=modules
        )
    return {
        **common,
        **{f"text_detection_{key}": value for key, value in zip(keys, detector)},
        **{f"text_recognition_{key}": value for key, value in zip(keys, recogniser)},
        "use_doc_orientation_classify": False,
        "use_doc_unwarping": False,
    }


@pytest.mark.slow
@pytest.mark.parametrize("package", ["paddleocr", "paddlex"])
def test_paddles_pipelines(package, paddleocr_python, page, tmp_path, monkeypatch):
    picture, lines = page
    settings = {format: paddlex_settings(package, format, tmp_path / format) for format in ("paddle", "onnx")}
    ours = [read(package, "oarlock", picture, settings[format], paddleocr_python) for format in settings]

    pip_install(paddleocr_python, "--no-deps", "--target", tmp_path / "peer", "onnxruntime")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "peer"))
    theirs = read(package, "onnxruntime", picture, settings["onnx"], paddleocr_python)
    assert ours == [theirs, theirs]
    assert letters(theirs) == letters(lines)


def served(command, picture):
    """The lines that `paddlex --serve`, unchanged, reads in a picture that is sent to it."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while "Uvicorn running" not in log:
                log += (line := server.stderr.readline())
                assert line, log
            body = json.dumps({"file": base64.b64encode(picture.read_bytes()).decode(), "fileType": 1})
            request = Request(
                f"http://127.0.0.1:{port}/ocr", body.encode(), {"Content-Type": "application/json"}
            )
            with build_opener(ProxyHandler({})).open(request) as reply:
                return json.load(reply)["result"]["ocrResults"][0]["prunedResult"]["rec_texts"]
        finally:
            server.terminate()


@pytest.mark.slow
def test_paddlex_serves_from_a_cache_that_one_run_has_warmed(paddleocr_python, page, tmp_path, monkeypatch):
    """The manual's recipe for an image."""
    picture, lines = page
    pipeline, cache = tmp_path / "OCR.yaml", tmp_path / "cache"
    pipeline.write_text(json.dumps(paddlex_settings("paddlex", "paddle", tmp_path)))
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(cache))
    monkeypatch.setenv("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", "True")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = paddleocr_python.with_name("oarlock"), "exec", "paddlex", "--pipeline", pipeline
    run(*command, "--input", picture)
    warmed = set(cache.rglob("*"))
    assert letters(served([*command, "--serve"], picture)) == letters(lines)
    assert not [path for path in set(cache.rglob("*")) - warmed if ".seal" not in path.name]
