import contextlib

import pytest

from stillshape import TextGenerationPipeline
from tests.server.harness import in_process


@pytest.fixture(scope="package")
def api(tiny):
    """Shared: tests that hold its steps or count its metrics use `serve` instead."""
    with in_process(tiny("llama").folder) as endpoint:
        yield endpoint


@pytest.fixture
def serve(tiny):
    with contextlib.ExitStack() as stack:
        yield lambda folder=None, **changes: stack.enter_context(in_process(folder or tiny("llama").folder, **changes))


@pytest.fixture(scope="package")
def pipe(tiny):
    """The library, one request at a time and with nothing reused or drafted."""
    options = {"speculate": False, "reuse_prefix": False}
    with TextGenerationPipeline(
        tiny("llama").folder, precision="float32", num_threads=1, slots=1, **options
    ) as pipeline:
        yield pipeline
