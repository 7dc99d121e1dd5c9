"""What the user asks of a compressed export, checked before anything slow starts."""

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import NARROW_PRECISIONS
from stillshape.graph_tools.compression.calibration import read_corpus
from stillshape.graph_tools.compression.prune import Sparsity
from stillshape.graph_tools.source import ModelPath

OWN_TEXT = "self"
# By form. The first is the default without sparsity.
_PRECISIONS = {"fused": (*NARROW_PRECISIONS, "int8"), "portable": ("int8",)}


@dataclass(frozen=True)
class CompressionOptions:
    precision: str
    bits_per_weight: float | None = None
    is_calibrated: bool = False
    corpus: str | None = None  # None: the model writes its own
    sparsity: Sparsity | None = None

    @classmethod
    def check(
        cls, form: str, precision: str | None, sparsity: object, calibration: ModelPath | None, bits: float | None
    ) -> "CompressionOptions | None":
        """None if the options ask for neither calibration nor a size."""
        pruning = None if sparsity is None else Sparsity.parse(sparsity)
        if calibration is None and pruning:
            raise StillshapeError(
                "sparsity needs calibration text (--calibration FILE or self): pruning by the weights' size alone "
                "ruins a language model. A checkpoint that is already pruned needs neither option."
            )
        if bits is not None:
            precision, bits = _precision_of_size(bits, form, precision, pruning), float(bits)
        if calibration is None:
            return cls(precision, bits) if precision and bits else None
        if not isinstance(calibration, str | os.PathLike):
            raise StillshapeError(f"calibration must name a text file, or be 'self', not {type(calibration).__name__}.")
        if form not in _PRECISIONS:
            raise StillshapeError(
                f"Calibration and sparsity are for the {' and '.join(_PRECISIONS)} forms, not {form}."
            )
        precision = precision or ("int8" if pruning else _PRECISIONS[form][0])
        if precision not in _PRECISIONS[form]:
            raise StillshapeError(
                f"With calibration or sparsity the {form} form is {' or '.join(_PRECISIONS[form])}, not {precision}."
            )
        if pruning and precision not in ("int4", "int8"):
            raise StillshapeError(f"A pruned model is int4 or int8, not {precision}, in which zeros save nothing.")
        if calibration == OWN_TEXT:  # a Path always names a file
            if Path(OWN_TEXT).is_file():
                notice(f"the model writes its own calibration text. For the file of that name, give ./{OWN_TEXT}")
            return cls(precision, bits, True, None, pruning)
        return cls(precision, bits, True, read_corpus(Path(calibration).expanduser()), pruning)


def _precision_of_size(bits: object, form: str, precision: str | None, pruning: Sparsity | None) -> str:
    """The name that a model of so many bits a weight goes by."""
    if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 0 < float(bits) < math.inf:
        raise StillshapeError(f"bits must be a number of bits a weight, such as 3.4, not {bits!r}.")
    if form != "fused":
        raise StillshapeError(f"bits is for the fused form, not {form}.")
    own = f"int{min(max(int(float(bits)), 2), 4)}"
    if pruning or precision not in (None, own):
        raise StillshapeError(
            f"bits of {bits} sets the size of an {own} model. It takes no sparsity or other precision."
        )
    return own
