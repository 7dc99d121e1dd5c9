"""How a checkpoint says that it is quantized, and the refusal of whatever cannot be read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.patches.config import Config

GPTQ, AWQ, COMPRESSED_TENSORS, FP8, MXFP4 = "gptq", "awq", "compressed-tensors", "fp8", "mxfp4"
_SPARSE_LAYOUTS = ("dense", "sparse-bitmask", "sparse-24-bitmask")
_COMPRESSED_LAYOUTS = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_SIDE_FILES = {"quantize_config.json": GPTQ, "quant_config.json": AWQ}  # of releases that left config.json alone


class Quantization(NamedTuple):
    method: str
    settings: dict[str, Any]


def read_quantization(folder: Path) -> Quantization | None:
    """None for float weights, which may be stored sparsely."""
    config = read_json(folder / "config.json")
    inner = config.get("text_config") if isinstance(config.get("text_config"), dict) else {}
    given = next(
        (
            each[field]
            for each in (config, inner)
            for field in ("quantization_config", "compression_config")
            if each and each.get(field)
        ),
        None,
    )
    for name, implied in _SIDE_FILES.items():
        if given is None and (folder / name).exists():
            given = {"quant_method": implied} | read_json(folder / name)
    if given is None:
        return None
    settings = given if isinstance(given, dict) else {}
    method = settings.get("quant_method") or (COMPRESSED_TENSORS if settings.get("sparsity_config") else None)
    if method is None and (settings.get("load_in_8bit") or settings.get("load_in_4bit")):
        method = "bitsandbytes"
    if not isinstance(method, str) or method not in _CHECKS:
        raise StillshapeError(
            f"This checkpoint is quantized with {method or 'an unknown method'}, which is not supported. "
            f"Supported: {', '.join(_CHECKS)}. Or give the original float checkpoint and choose a precision."
        )
    _CHECKS[method](Config(settings))
    is_only_sparse = method == COMPRESSED_TENSORS and not settings.get("config_groups")
    return None if is_only_sparse else Quantization(method, settings)


def _refuse(name: str, value: object, reason: str) -> NoReturn:
    raise StillshapeError(
        f"This checkpoint's quantization has {name} = {value!r:.200}, which is not supported: {reason}."
    )


def _require(settings: Config, name: str, *allowed: object) -> None:
    """The first is the default."""
    value = settings.get(name, allowed[0])
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        _refuse(name, value, f"it must be {' or '.join(map(str, allowed))}")


def _require_absent(settings: Config, reason: str, *names: str) -> None:
    for name in filter(settings.get, names):
        _refuse(name, settings.get(name), reason)


def _check_gptq(settings: Config) -> None:
    _require(settings, "bits", 4, 2, 3, 8)
    for name in "checkpoint_format", "format":
        _require(settings, name, "gptq", "gptq_v2")
    _require(settings, "pack_dtype", "int32")
    _require_absent(settings, "the weights are not in GPTQ's own layout", "is_marlin_format", "rotation", "adapter")


def _check_awq(settings: Config) -> None:
    for name in "bits", "w_bit":
        _require(settings, name, 4)
    for name in "version", "format", "checkpoint_format":
        _require(settings, name, "gemm")
    _require(settings, "zero_point", True, False)
    _require_absent(settings, "the weights are not in AWQ's own layout", "rotation", "adapter")
    if "llm" in str(settings.get("backend")):
        _refuse("backend", settings.get("backend"), "the weights must be packed as AutoAWQ packs them")


def _check_compressed_tensors(settings: Config) -> None:
    _require_absent(settings, "it rotates the weights and their inputs", "transform_config")
    sparsity, groups = settings.get("sparsity_config", {}), settings.get("config_groups", {})
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") not in _SPARSE_LAYOUTS:
        layout = sparsity.get("format") if isinstance(sparsity, dict) else sparsity
        raise StillshapeError(
            f"This checkpoint's sparse layout {layout!r} is not supported. Supported: {', '.join(_SPARSE_LAYOUTS)}."
        )
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        _refuse("config_groups", groups, "each group must be spelt out")
    if groups:
        _require(settings, "format", *_COMPRESSED_LAYOUTS, "mixed-precision")
    for group in map(Config, groups.values()):
        _require(group, "format", *_COMPRESSED_LAYOUTS)
        if not isinstance(weights := group.get("weights", {}), dict):
            _refuse("weights", weights, "it must be a set of settings")
        _require(Config(weights), "type", "int", "float")
        _require(Config(weights), "strategy", "tensor", "channel", "group", "block")
        _require(Config(weights), "num_bits", *([8] if weights.get("type") == "float" else range(8, 1, -1)))


def _check_fp8(settings: Config) -> None:
    _require(settings, "fmt", "e4m3", "e5m2")


_CHECKS: dict[str, Callable[[Config], None]] = {
    GPTQ: _check_gptq,
    AWQ: _check_awq,
    COMPRESSED_TENSORS: _check_compressed_tensors,
    FP8: _check_fp8,
    "fbgemm_fp8": _check_fp8,
    MXFP4: lambda settings: None,
}
