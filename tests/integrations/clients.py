"""`python clients.py JOB PATH` prints, as JSON, the results of a package that uses ONNX Runtime.

It knows nothing of Oarlock. The packages are in the zoo's environment for them.
"""

import json
import sys

import numpy as np

SENTENCES = ["The oars dip together.", "A much longer sentence, so that the shorter one has to be padded."]


def features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    models = (ORTModelForFeatureExtraction.from_pretrained(folder, use_io_binding=x) for x in (False, True))
    return [model(**tokens).last_hidden_state for model in models]


def generation(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model, results = ORTModelForCausalLM.from_pretrained(folder), []
    for model.use_io_binding in False, True:
        results += [model.generate(**tokens, max_new_tokens=12, num_beams=beams) for beams in (1, 3)]
    return results


def transcription(folder):
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor

    seconds = np.arange(32000) / 16000
    sound = np.sin(2 * np.pi * 220 * seconds * (1 + seconds))
    spectra = torch.from_numpy(
        AutoFeatureExtractor.from_pretrained(folder)(sound, sampling_rate=16000).input_features
    )
    models = (ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_io_binding=x) for x in (False, True))
    return [model.generate(spectra, max_new_tokens=6, language="en") for model in models]


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    return [SentenceTransformer(folder, backend="onnx").encode(SENTENCES)]


def fastembed(folder):
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
    return [list(model.embed(SENTENCES)), list(model.embed(SENTENCES * 2, batch_size=1, parallel=2))]


def rapidocr_onnxruntime(picture):
    from rapidocr_onnxruntime import RapidOCR

    return list(zip(*RapidOCR()(picture)[0]))


def rapid_layout(picture):
    from rapid_layout import RapidLayout

    found = RapidLayout(conf_thresh=0.2)(picture)
    return [found.boxes, found.class_names, found.scores]


if __name__ == "__main__":
    job, path = sys.argv[1:]
    results = [np.asarray(result).tolist() for result in globals()[job](path)]
    print(json.dumps([sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0], results]))
