"""Rearranging the rows of matrices before any is read."""

import dataclasses
from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes, as_floats


def take_rows(matrix: CodedTensor, rows: Array) -> CodedTensor:
    shape = len(rows), matrix.shape[1]
    return dataclasses.replace(matrix, shape=shape, read_codes=lambda wanted: matrix.codes(rows[wanted]), narrow=None)


def change_rows(matrix: CodedTensor, change: Callable[[Codes | Floats], Codes | Floats]) -> CodedTensor:
    return dataclasses.replace(matrix, read_codes=lambda wanted: change(matrix.codes(wanted)), narrow=None)


def alternate(first: CodedTensor, second: CodedTensor, run: int) -> CodedTensor:
    """`run` rows of the first, as many of the second, and so on."""

    def read(wanted: Array) -> Codes | Floats:
        from_second, rows = wanted // run % 2 == 1, wanted // (2 * run) * run + wanted % run
        if from_second.all() or not from_second.any():
            return (second if from_second[0] else first).codes(rows)
        return np.where(from_second[:, None], as_floats(second.codes(rows)), as_floats(first.codes(rows)))

    return CodedTensor(
        first.path,
        " and ".join(dict.fromkeys([first.dtype, second.dtype])),
        (first.shape[0] + second.shape[0], first.shape[1]),
        max(first.bits, second.bits),
        read,
        has_zero_points=first.has_zero_points or second.has_zero_points,
    )
