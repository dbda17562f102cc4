"""Libraries that sit on ONNX Runtime, as they are and after `tensorweld.onnx.install()`."""

from collections.abc import Callable
from functools import partial

from benchmarks.clients import files, jobs
from benchmarks.workload import OURS, Call, Group, Row


def _theirs(job: Callable[[], object]) -> Call:
    files.use_libraries()
    return job()


def _ours(job: Callable[[], Call]) -> Call:
    import tensorweld.onnx

    tensorweld.onnx.install()
    return _theirs(job)


def _row(name: str, job: Callable[[], Call], tolerance: float = Row.tolerance) -> Row:
    engines = {"ONNX Runtime": partial(_theirs, job), OURS: partial(_ours, job)}
    return Row(name, engines, target=1.0, tolerance=tolerance)


GROUP = Group(
    "Libraries on ONNX Runtime",
    [
        _row("sentence-transformers: MiniLM, 32 texts", jobs.sentence_transformers),
        _row("optimum features: MiniLM, 8 texts, I/O binding", jobs.optimum_features),
        _row("optimum generate: distilgpt2, 32 tokens", jobs.optimum_generate),
        _row("optimum Whisper: tiny, 4 sentences", jobs.optimum_whisper),
        _row("fastembed: MiniLM, 32 texts", jobs.fastembed),
        _row("magika: 8 files, one by one", jobs.magika),
        _row("rapidocr: a page of 8 lines", jobs.rapidocr),
        _row("silero-vad: 4 sentences, 32 ms a call", jobs.silero_vad),
        _row("faster-whisper's detector: 4 sentences", jobs.faster_whisper_vad),
        # Its vocoder magnifies rounding: ONNX Runtime is 3e-4 from the reference interpreter.
        _row("piper: 2 sentences", jobs.piper, tolerance=1e-3),
        *(
            _row(f"skl2onnx {name}: 1,000 rows", partial(jobs.skl2onnx, kind))
            for name, kind in (
                ("logistic regression", "LogisticRegression"),
                ("random forest", "RandomForestClassifier"),
                ("gradient boosting", "GradientBoostingClassifier"),
            )
        ),
    ],
    target=1.3,
)
