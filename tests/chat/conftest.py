import pytest

from stillshape import TextGenerationPipeline
from tests.support.scripted import chat_checkpoint


@pytest.fixture
def open_chat(tmp_path_factory):
    def make(*arguments, **settings):
        folder = chat_checkpoint(tmp_path_factory.mktemp("chat"), *arguments, **settings)
        return TextGenerationPipeline(folder, precision="float32", num_threads=1)

    return make


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="package")
def pipe(folder):
    with TextGenerationPipeline(folder, precision="float32", num_threads=1, max_new_tokens=200) as pipeline:
        yield pipeline
