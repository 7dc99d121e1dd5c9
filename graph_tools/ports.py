"""A graph's inputs and outputs. Each form declares its own in one table of these, for its writer, engine and report."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Port(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]  # sizes, or the names of sizes that are not bound yet

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

    @property
    def bytes(self) -> int:
        return -(-self.size // 2) if self.dtype == "int4" else self.size * np.dtype(self.dtype).itemsize

    def bound(self, sizes: Mapping[str, int]) -> "Port":
        return Port(self.dtype, tuple(sizes.get(size, size) for size in self.shape))


Ports = Mapping[str, Port]


def describe_ports(ports: Ports) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": port.dtype, "shape": list(port.shape)} for name, port in ports.items()]
