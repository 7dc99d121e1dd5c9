"""What follows an embedder's or a reranker's hidden states: pooling, and then steps on a text's one vector."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stillshape.patches.layers import Activation

Task = Literal["generate", "embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class VectorStep:
    """activation(f(x)), where f is x W + bias, a layer norm, x over its length, or x itself."""

    kind: Literal["dense", "norm", "unit", "identity"]
    activation: Activation | Literal["tanh"] | None = None
    epsilon: float = 0.0


class StoredStep(NamedTuple):
    step: VectorStep
    module: str = ""  # as its file names it
    outputs: int = 0
    bias: bool = True


class Classifier(NamedTuple):
    """A sequence-classification head, which gives one score."""

    mode: PoolingMode
    steps: list[StoredStep]

    @classmethod
    def on_first_token(cls, hidden: int, dense: str, scorer: str) -> "Classifier":
        return cls(
            "cls", [StoredStep(VectorStep("dense", "tanh"), dense, hidden), StoredStep(VectorStep("dense"), scorer, 1)]
        )
