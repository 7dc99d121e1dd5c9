"""Importing coremltools, which is optional."""

import importlib
import logging
import sys
from typing import Any

from stillshape.errors import StillshapeError, install_hint

# coremltools imports each of these that is installed, for converters that are not used here. That takes seconds.
_FRAMEWORKS = ("torch", "torchvision", "torchaudio", "torchao", "executorch", "transformers", "tensorflow")


def coremltools(submodule: str = "") -> Any:
    if not sys.modules.get("coremltools"):
        _import_alone()
    return importlib.import_module(f"coremltools.{submodule}" if submodule else "coremltools")


def require_native_parts() -> None:
    """pip falls back on a source package without them where coremltools has no wheel, and that still imports."""
    for name in "libmilstoragepython", "libmodelpackage":
        try:
            coremltools(name)
        except ImportError as error:
            raise StillshapeError(
                f"This coremltools lacks its native part ({error}), so it cannot write a package. Its wheels have "
                "that part only for some systems and versions of Python: use one of those, on macOS or x86-64 Linux."
            ) from None


def _import_alone() -> None:
    hidden = [] if "torch" in sys.modules else [name for name in _FRAMEWORKS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)  # away from macOS it warns about each part of Apple's runtime
    try:
        importlib.import_module("coremltools")
    except ImportError as error:
        raise StillshapeError(f"Core ML needs coremltools ({error}). {install_hint('coreml')}.") from None
    finally:
        logger.setLevel(level)
        for name in hidden:
            del sys.modules[name]
