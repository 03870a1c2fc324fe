"""`python read_page.py PACKAGE ENGINE PICTURE SETTINGS` prints, as JSON, the lines that the package reads.

It is a process of its own because `use_in` lasts as long as the process does.
"""

import json
import os
import sys


def rapidocr(picture, settings):
    from rapidocr import EngineType, ModelType, OCRVersion, RapidOCR

    kinds = {"engine_type": EngineType, "model_type": ModelType, "ocr_version": OCRVersion}
    params = {key: kinds.get(key.partition(".")[2], str)(value) for key, value in settings.items()}
    return RapidOCR(params=params)(picture).txts


def paddleocr(picture, settings):
    from paddleocr import PaddleOCR

    (result,) = PaddleOCR(**settings).predict(picture)
    return result["rec_texts"]


def paddlex(picture, settings):
    from paddlex import create_pipeline

    (result,) = create_pipeline(config=settings).predict(picture)
    return result["rec_texts"]


if __name__ == "__main__":
    package, engine, picture, settings = sys.argv[1:]
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"  # it would try to reach the model hubs
    if engine == "oarlock":
        sys.modules.update(onnxruntime=None, openvino=None, paddle=None)  # importing these now fails
        import oarlock

        oarlock.use_in(package)
    print(json.dumps(globals()[package](picture, json.loads(settings))))
