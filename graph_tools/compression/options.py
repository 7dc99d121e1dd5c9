"""What the user asks of a calibrated export, checked before anything slow starts."""

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.graph_tools.compression.calibration import read_corpus
from stillshape.graph_tools.compression.prune import Sparsity
from stillshape.graph_tools.source import ModelPath

OWN_TEXT = "self"
_PRECISIONS = {"fused": ("int4", "int8"), "portable": ("int8",)}  # by form; the first is the default without sparsity


@dataclass(frozen=True)
class CompressionOptions:
    precision: str
    corpus: str | None  # None: the model writes its own
    sparsity: Sparsity | None = None
    bits_per_weight: float | None = None

    @classmethod
    def check(
        cls, form: str, precision: str | None, sparsity: object, calibration: ModelPath | None, bits: float | None
    ) -> "CompressionOptions | None":
        """None if the options ask for no calibration."""
        pruning = None if sparsity is None else Sparsity.parse(sparsity)
        if calibration is None:
            if pruning:
                raise StillshapeError(
                    "sparsity needs calibration text (--calibration FILE or self): pruning by the weights' size alone "
                    "ruins a language model. A checkpoint that is already pruned needs neither option."
                )
            if bits is not None:
                raise StillshapeError("bits needs calibration text (--calibration FILE or self).")
            return None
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
        if bits is not None:
            if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 0 < float(bits) < math.inf:
                raise StillshapeError(f"bits must be a number of bits a weight, such as 5.5, not {bits!r}.")
            if precision != "int4" or pruning:
                raise StillshapeError("bits sets the size of calibrated int4. It takes no sparsity or other precision.")
            bits = float(bits)
        if calibration == OWN_TEXT:  # a Path always names a file
            if Path(OWN_TEXT).is_file():
                notice(f"the model writes its own calibration text. For the file of that name, give ./{OWN_TEXT}")
            return cls(precision, None, pruning, bits)
        return cls(precision, read_corpus(Path(calibration).expanduser()), pruning, bits)
