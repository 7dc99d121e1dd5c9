"""The tensors of a pytorch_model.bin, in the zip layout or the older one. Nothing that the file names is ever run."""

import io
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor

_OLD_LAYOUT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}

Spans = dict[str, tuple[int, int]]  # storage key -> (offset in the file, bytes)


class _Storage(NamedTuple):
    key: str
    dtype: str
    item_size: int


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _InertUnpickler(pickle.Unpickler):
    """Answers the few names that a state dict uses with stand-ins that only record their arguments."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return type("StateDict", (dict,), {})  # unlike dict, it accepts torch's `_metadata` attribute
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, start, shape, strides, *_: _View(storage, start, tuple(shape), tuple(strides))
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise StillshapeError(
            f"{self.path} holds more than weights: it asks to run {module}.{name}. Stillshape never runs pickled code."
        )

    def persistent_load(self, identity: Any) -> _Storage:
        _, (dtype, item_size), key, _, _, *view = identity
        if any(view):
            raise ValueError("storage views are not supported")
        return self.storages.setdefault(key, _Storage(key, dtype, item_size))


def list_torch_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            state, spans = _read_zip(file, path) if is_zip else _read_old_layout(file, path)
        size = path.stat().st_size
        if any(offset + length > size for offset, length in spans.values()):
            raise ValueError("the file ends before its tensors do")
        return {name: _locate(path, view, spans) for name, view in state.items() if isinstance(view, _View)}
    except StillshapeError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise StillshapeError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, Spans]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        state = _InertUnpickler(io.BytesIO(archive.read(members["data.pkl"])), path).load()
    spans = {}
    for name, member in members.items():
        if name.startswith("data/"):
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed after torch saved it")
            file.seek(member.header_offset + 26)  # the local header ends with the lengths of its name and extra field
            skipped = sum(struct.unpack("<HH", file.read(4)))
            spans[name.removeprefix("data/")] = (file.tell() + skipped, member.file_size)
    return state, spans


def _read_old_layout(file: IO[bytes], path: Path) -> tuple[Any, Spans]:
    """Five pickles (magic, version, system, state dict, storage keys), then each storage after its element count."""
    readers = [_InertUnpickler(file, path) for _ in range(5)]
    if readers[0].load() != _OLD_LAYOUT_MAGIC:
        raise ValueError("it is not a torch checkpoint")
    _, _, state, keys = (reader.load() for reader in readers[1:])
    spans = {}
    for key in keys:
        length = struct.unpack("<Q", file.read(8))[0] * readers[3].storages[key].item_size
        spans[key] = (file.tell(), length)
        file.seek(length, io.SEEK_CUR)
    return state, spans


def _locate(path: Path, view: _View, spans: Spans) -> StoredTensor:
    offset, length = spans[view.storage.key]
    item_size = view.storage.item_size
    if not all(type(number) is int and number >= 0 for number in (view.start, *view.shape, *view.strides)):
        raise ValueError("a tensor has an invalid shape")
    tensor = StoredTensor(path, view.storage.dtype, offset + view.start * item_size, view.shape, view.strides)
    if all(view.shape) and (view.start + tensor.extent) * item_size > length:
        raise ValueError("a tensor reaches past its storage")
    return tensor
