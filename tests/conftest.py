import functools
import importlib
import os
from typing import NamedTuple

import pytest

# Hundreds of tests start Python. With this set, each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The workers share the cores, so a thread that spins while it waits takes the other's time.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # its least
_SPINNING = "session.intra_op.allow_spinning"


class Tiny(NamedTuple):
    folder: object  # the checkpoint, shared by all tests: copy it before changing it
    model: object  # transformers' model


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STILLSHAPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _sleeping_threads():
    """In this process, ONNX Runtime's idle threads sleep too. Commands and servers run with the product's settings."""
    import stillshape  # noqa: F401 (it turns off telemetry, which must come first)

    onnxruntime = importlib.import_module("onnxruntime")
    create = onnxruntime.InferenceSession.__init__

    def without_spinning(session, model, sess_options=None, *arguments, **keywords):
        options = sess_options or onnxruntime.SessionOptions()
        try:
            options.get_session_config_entry(_SPINNING)
        except RuntimeError:  # not set. Setting it twice would log a warning
            options.add_session_config_entry(_SPINNING, "0")
        create(session, model, options, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "__init__", without_spinning)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") -> a saved checkpoint and its model, made once. The names are `tests.support.tiny.MODELS`."""
    from tests.support.tiny import build_model, save_checkpoint

    @functools.cache
    def make(name):
        model = build_model(name)
        return Tiny(save_checkpoint(model, tmp_path_factory.mktemp(name)), model)

    return make
