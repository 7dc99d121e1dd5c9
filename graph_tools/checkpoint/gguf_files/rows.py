"""Rearranging the rows of matrices before any is read."""

import dataclasses
from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Rows, as_floats, multiplied


def take_rows(matrix: CodedTensor, rows: Array) -> CodedTensor:
    shape = len(rows), matrix.shape[1]
    return dataclasses.replace(matrix, shape=shape, read_codes=lambda wanted: matrix.codes(rows[wanted]), narrow=None)


def change_rows(matrix: CodedTensor, change: Callable[[Rows], Rows]) -> CodedTensor:
    return dataclasses.replace(matrix, read_codes=lambda wanted: change(matrix.codes(wanted)), narrow=None)


def multiply_rows(matrix: CodedTensor, factors: Floats, run: int) -> CodedTensor:
    """The first `run` rows by the first factor, and so on."""

    def narrow(columns: slice) -> CodedTensor:
        assert matrix.narrow
        return multiply_rows(matrix.narrow(columns), factors, run)

    def read(wanted: Array) -> Rows:
        return multiplied(matrix.codes(wanted), factors[wanted // run])

    return dataclasses.replace(matrix, read_codes=read, narrow=narrow if matrix.narrow else None)


def alternate(first: CodedTensor, second: CodedTensor, run: int) -> CodedTensor:
    """`run` rows of the first, as many of the second, and so on."""

    def read(wanted: Array) -> Rows:
        from_second, rows = wanted // run % 2 == 1, wanted // (2 * run) * run + wanted % run
        if from_second.all() or not from_second.any():
            return (second if from_second[0] else first).codes(rows)
        return np.where(from_second[:, None], as_floats(second.codes(rows)), as_floats(first.codes(rows)))

    def kind_of_row(row: int) -> tuple[str, int]:
        owner = second if row // run % 2 else first
        return owner.dtype, owner.bits

    return CodedTensor(
        first.path,
        " and ".join(dict.fromkeys([first.dtype, second.dtype])),
        (first.shape[0] + second.shape[0], first.shape[1]),
        max(first.bits, second.bits),
        read,
        kind_of_row=kind_of_row,
        has_zero_points=first.has_zero_points or second.has_zero_points,
    )
