"""RapidOCR reading a whole page with its default models: detection, direction and recognition."""

from itertools import cycle

import numpy as np

from benchmarks.engines import Feeds, Runner, Settings


def _replay_models(reader, page: np.ndarray) -> None:
    """Make each stage's model answer from a recording, so that only RapidOCR's own work is timed."""
    stages = {stage: (stage.session, []) for stage in (reader.text_det, reader.text_cls, reader.text_rec)}

    def recorder(session, answers):
        def record(batch):
            answers.append(session(batch))
            return answers[-1]

        return record

    for stage, (session, answers) in stages.items():
        stage.session = recorder(session, answers)
    reader(page)
    for stage, (_, answers) in stages.items():
        stage.session = lambda batch, recording=cycle(answers): next(recording)  # noqa: B008


def load(engine: str, settings: Settings, example: Feeds, replay: bool) -> Runner:
    """The output is the page's text as code points, so that any other text counts as a wrong result."""
    from rapidocr import RapidOCR

    if engine == "oarlock":
        import oarlock

        oarlock.use_in("rapidocr", precision=settings.precision)
    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": settings.threads}
    reader = RapidOCR(params={"Global.log_level": "error", **threads})
    if replay:
        reader(example["page"])
        _replay_models(reader, example["page"])
    return lambda feeds: [np.array([ord(letter) for letter in "\n".join(reader(feeds["page"]).txts)])]
