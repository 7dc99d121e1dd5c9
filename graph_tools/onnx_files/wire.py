"""Just enough of the protocol buffer encoding to look inside an ONNX file without loading it or importing onnx."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# Field numbers, from onnx.proto.
MODEL_GRAPH, MODEL_OPSET = 7, 8
GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT = 5, 11, 12
TENSOR_RAW_DATA, TENSOR_EXTERNAL_DATA, TENSOR_DATA_LOCATION = 9, 13, 14

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Message:
    """A span of `data`. Every method raises ValueError if it is not a valid message."""

    data: bytes | mmap.mmap
    start: int
    end: int

    @classmethod
    def of(cls, data: bytes | mmap.mmap) -> "Message":
        return cls(data, 0, len(data))

    def __bytes__(self) -> bytes:
        return self.data[self.start : self.end]

    def children(self, number: int) -> list["Message"]:
        return [value for found, _, value in self._fields() if found == number]

    def child(self, *numbers: int) -> "Message":
        """The field at this path. An absent one is empty, so it reads as no text and as zero."""
        found = self.children(numbers[0])
        message = found[-1] if found else Message.of(b"")
        return message.child(*numbers[1:]) if numbers[1:] else message

    def text(self) -> str:
        return bytes(self).decode()

    def integer(self) -> int:
        return self._varint(self.start)[0] if self.start < self.end else 0

    def edit(self, number: int, change: Callable[["Message"], bytes]) -> bytes:
        """This message, with each field of this number replaced by the encoded fields that `change` makes of it."""
        return b"".join(
            change(value) if found == number else self.data[first : value.end] for found, first, value in self._fields()
        )

    def _fields(self) -> Iterator[tuple[int, int, "Message"]]:
        """Each field's number, where its tag starts, and its value."""
        at = self.start
        while at < self.end:
            tag, start = self._varint(at)
            if tag & 7 == _DELIMITED:
                size, start = self._varint(start)
                end = start + size
            elif tag & 7 == _VARINT:
                end = self._varint(start)[1]
            else:
                end = start + _FIXED_BYTES.get(tag & 7, self.end)
            if end > self.end or tag < 8:
                raise ValueError(f"no valid field starts at byte {at}")
            yield tag >> 3, at, Message(self.data, start, end)
            at = end

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self.data[at : min(at + 10, self.end)]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, at + index + 1
        raise ValueError(f"no valid number starts at byte {at}")


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode(number << 3 | _VARINT) + _encode(value)
    return _encode(number << 3 | _DELIMITED) + _encode(len(value)) + value


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
