import numpy as np
import pytest


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Sentences of a few words, so that, as in real text, some inputs are far commoner than others."""
    words = [
        "the",
        "a",
        "ship",
        "sailed",
        "north",
        "at",
        "dawn",
        "and",
        "then",
        "turned",
        "toward",
        "land",
        ",",
        ".",
        "harbour",
        "12",
    ]
    chosen = np.random.default_rng(0).choice(words, (100, 10))
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text("\n".join(" ".join(line) for line in chosen))
    return path
