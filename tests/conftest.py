import functools
from typing import NamedTuple

import pytest


class Tiny(NamedTuple):
    folder: object  # the checkpoint, shared by all tests: copy it before changing it
    model: object  # transformers' model


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STILLSHAPE_CACHE", str(tmp_path_factory.mktemp("cache")))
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
