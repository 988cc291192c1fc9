"""The imported routines that btdsec can supply, each from its documented arguments."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from btdsec.tracer.formats.supplied.assembly import FLOAT, Expression, Integer, Routine, combined, int32
from btdsec.tracer.formats.supplied.nests import Array, Window, convolve, dense, multiply
from btdsec.tracer.runners.libc import MATH

Imports = Callable[[str], int]  # the address of an imported function
Writer = Callable[[Routine, Imports], Integer | None]  # it returns the routine's result
ROW_MAJOR, NO_TRANSPOSE = 101, 111  # CBLAS's constants
NHWC, HWIO = (0, 2, 3, 1), (2, 3, 1, 0)
VECTOR_MATHS = re.compile(
    r"Sleef_(?P<name>[a-z0-9]+?f)(?P<lanes>4|8|16)(_u\d\d)?(sse\d|avx\w*)?|_ZGV[bcde]N(?P<count>4|8|16)v{1,2}_(?P<plain>\w+f)"
)


def _matrix(
    routine: Routine, address: Integer, sizes: tuple[Integer, Integer], leading: Integer, by_rows: Integer
) -> Array:
    """`by_rows` is 1 if the elements of a row are neighbours, and 0 if those of a column are."""
    flag, extra = routine.let(by_rows), routine.let(leading - 1)
    return Array(address, sizes, [routine.let(flag * extra + 1), routine.let(leading - flag * extra)])


def _xla_matmul(routine: Routine, _: Imports) -> None:
    """(options, out, lhs, rhs, m, n, k, transpose_lhs, transpose_rhs), in column-major order."""
    out, lhs, rhs, m, n, k = map(routine.argument, range(1, 7))
    left, right = (routine.let(1 - routine.let(combined("==", int32(routine.argument(i)), 0))) for i in (7, 8))
    a = _matrix(routine, lhs, (m, k), left * (k - m) + m, left)
    b = _matrix(routine, rhs, (k, n), right * (n - k) + k, right)
    multiply(routine, Array(out, (n, m), (m, 1)), _transposed(b), _transposed(a))


def _transposed(matrix: Array) -> Array:
    return Array(matrix.address, matrix.sizes[::-1], matrix.strides[::-1])


def _xla_convolution(routine: Routine, imports: Imports, *, grouped: bool) -> None:
    out, lhs, rhs, batch, rows, columns, channels, *rest = map(routine.argument, range(1, 25))
    *kernel, depth, filters, out_rows, out_columns = rest[:6]
    strides, (top, _, left, _), spreads, dilations = rest[6:8], rest[8:12], rest[12:14], rest[14:16]
    with routine.when(spreads[0] * spreads[1], "!=", 1):
        routine.call(imports("XLA's transposed convolution"))
    y = dense(routine, out, (batch, filters, out_rows, out_columns), NHWC)
    x = dense(routine, lhs, (batch, channels, rows, columns), NHWC)
    weight = dense(routine, rhs, (filters, depth, *kernel), HWIO)
    convolve(routine, y, x, weight, Window(strides, (top, left), dilations), rest[16] if grouped else 1)


def _cblas_sgemm(routine: Routine, _: Imports) -> None:
    """(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)"""
    order, first, second, m, n, k, lda, ldb, ldc = (
        routine.let(int32(routine.argument(i))) for i in (0, 1, 2, 3, 4, 5, 7, 9, 11)
    )
    by_rows = routine.let(combined("==", order, ROW_MAJOR))
    left, right = (combined("==", combined("==", flag, NO_TRANSPOSE), by_rows) for flag in (first, second))
    a = _matrix(routine, routine.argument(6), (m, k), lda, left)
    b = _matrix(routine, routine.argument(8), (k, n), ldb, right)
    c = _matrix(routine, routine.argument(10), (m, n), ldc, by_rows)
    alpha, beta = map(int32, routine.float_arguments)
    multiply(routine, c, a, b, alpha, c, beta)


def _cblas_sgemv(routine: Routine, _: Imports) -> None:
    """(order, trans, m, n, alpha, a, lda, x, incx, beta, y, incy), with positive increments."""
    order, flag, m, n, lda, incx, incy = (routine.let(int32(routine.argument(i))) for i in (0, 1, 2, 3, 5, 7, 9))
    plain = routine.let(combined("==", flag, NO_TRANSPOSE))
    rows, columns = routine.let(plain * (m - n) + n), routine.let(plain * (n - m) + m)
    by_rows = combined("==", combined("==", order, ROW_MAJOR), plain)
    a = _matrix(routine, routine.argument(4), (rows, columns), lda, by_rows)
    x, y = Array(routine.argument(6), (columns, 1), (incx, 0)), Array(routine.argument(8), (rows, 1), (incy, 0))
    alpha, beta = map(int32, routine.float_arguments)
    multiply(routine, y, a, x, alpha, y, beta)


def _fortran_sgemm(routine: Routine, _: Imports) -> None:
    """As CBLAS's without the order, in column-major order, with every argument behind a pointer."""
    m, n, k, alpha, lda, ldb, beta, ldc = (routine.load(routine.argument(i), 4) for i in (2, 3, 4, 5, 7, 9, 10, 12))
    letters = [routine.load(routine.argument(i), 1) for i in (0, 1)]
    left, right = (1 - sum(routine.let(combined("==", flag, ord(no))) for no in "Nn") for flag in letters)
    a = _matrix(routine, routine.argument(6), (m, k), lda, left)
    b = _matrix(routine, routine.argument(8), (k, n), ldb, right)
    c = Array(routine.argument(11), (m, n), (1, ldc))
    multiply(routine, c, a, b, alpha, c, beta)


def _lane_by_lane(routine: Routine, imports: Imports, *, name: str, lanes: int) -> None:
    """A function of vectors, by calls to the C library's function of one float."""
    arity = MATH[name][1]
    buffers = [routine.buffer(FLOAT * lanes) for _ in range(arity)]
    move = {4: "0f", 8: "c5fc", 16: "62f17c48"}[lanes]  # movups, in the encoding for that width
    for number, buffer in enumerate(buffers):
        routine.point(buffer)
        routine.emit(f"{move}11", "B", 6 | number << 3)  # to [rsi]
    for lane in range(0, FLOAT * lanes, FLOAT):
        for number, buffer in enumerate(buffers):
            routine.point(buffer + lane)
            routine.emit("f30f10", "B", 6 | number << 3)  # movss from [rsi]
        routine.call(imports(name))
        routine.store_float(buffers[0] + lane)
    routine.point(buffers[0])
    routine.emit(f"{move}1006")


def _parallel(routine: Routine, _: Imports) -> Expression:
    """OpenMP's team is one thread."""
    return routine.call(routine.argument(0), routine.argument(1))


WRITERS: dict[str, Writer] = {
    **{
        f"__xla_cpu_runtime_{library}{name}F32": writer
        for library in ("Eigen", "EigenSingleThreaded", "MKL", "MKLSingleThreaded", "ACL")
        for name, writer in (
            ("MatMul", _xla_matmul),
            ("Conv", partial(_xla_convolution, grouped=False)),
            ("Conv2D", partial(_xla_convolution, grouped=True)),
        )
    },
    "cblas_sgemm": _cblas_sgemm,
    "cblas_sgemv": _cblas_sgemv,
    "sgemm_": _fortran_sgemm,
    "GOMP_parallel": _parallel,
    **dict.fromkeys(("GOMP_barrier", "omp_get_thread_num", "omp_set_num_threads"), lambda *_: 0),
    **dict.fromkeys(("omp_get_num_threads", "omp_get_max_threads"), lambda *_: 1),
}


def writer_of(name: str) -> Writer | None:
    if (found := VECTOR_MATHS.fullmatch(name)) and (scalar := found["name"] or found["plain"]) in MATH:
        return partial(_lane_by_lane, name=scalar, lanes=int(found["lanes"] or found["count"]))
    return WRITERS.get(name)
