"""The tensors of a .safetensors file."""

import json
from pathlib import Path

import safetensors

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor, contiguous_strides

_FLOAT_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def list_safetensors(path: Path) -> dict[str, StoredTensor]:
    # The library validates the file. It is not used for reading, since it keeps every page that it has read mapped.
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise StillshapeError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            _FLOAT_NAMES.get(entry["dtype"], entry["dtype"]),
            start + entry["data_offsets"][0],
            tuple(entry["shape"]),
            contiguous_strides(tuple(entry["shape"])),
        )
        for name, entry in header.items()
    }
