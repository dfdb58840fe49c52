"""Tensors that stay on disk, or stay uncomputed, until the model is written."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fusions.report import ModelError

BLOCK_BYTES = 1024 * 1024  # small enough to stay in the processor's cache


class Stored(ir.LazyTensor):
    """A run of bytes in a file. It is read, not mapped, so that it holds no memory between uses."""

    def __init__(self, path: Path, tensor: ir.ExternalTensor) -> None:
        super().__init__(self._read, tensor.dtype, tensor.shape, name=tensor.name)
        self.path, self.offset = path, tensor.offset or 0
        if tensor.length not in (None, self.nbytes):
            raise ModelError(f"the weight {tensor.name!r} has {tensor.length} bytes, and its shape needs {self.nbytes}")
        if self.offset < 0 or self.offset + self.nbytes > path.stat().st_size:
            raise ModelError(f"{path.name} is truncated: it ends before the weight {tensor.name!r} does")

    def rows(self, start: int, stop: int) -> np.ndarray:
        count, *rest = self.shape.numpy()
        size = self.nbytes // count
        data = np.fromfile(self.path, np.uint8, (stop - start) * size, offset=self.offset + start * size)
        return data.view(self.dtype.numpy()).reshape(stop - start, *rest)

    def _read(self) -> ir.TensorProtocol:
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape)
        return ir.Tensor(data.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype)


class RowByRow(ir.LazyTensor):
    """A function of other tensors that works on any run of their rows, and so can be written a block at a time."""

    def __init__(
        self,
        function: Callable[..., np.ndarray],
        sources: Sequence[ir.TensorProtocol],
        dtype: ir.DataType,
        shape: Sequence[int],
    ) -> None:
        super().__init__(lambda: ir.Tensor(self.apply(*(source.numpy() for source in sources))), dtype, ir.Shape(shape))
        self.function, self.sources = function, sources

    def apply(self, *rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.function(*rows), self.dtype.numpy(), order="C")


class AfterZeros(ir.LazyTensor):
    """A table with a row of zeros in front."""

    def __init__(self, table: ir.TensorProtocol) -> None:
        count, *rest = table.shape.numpy()
        self.table, self.zeros = table, np.zeros((1, *rest), table.dtype.numpy())
        whole = ir.Shape([count + 1, *rest])
        super().__init__(lambda: ir.Tensor(np.concatenate([self.zeros, table.numpy()])), table.dtype, whole)


def deferred(compute: Callable[[], np.ndarray], dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    def computed() -> ir.Tensor:
        return ir.Tensor(np.asarray(compute(), dtype.numpy(), order="C").reshape(shape))

    return ir.LazyTensor(computed, dtype, ir.Shape(shape))


def blocks(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """The tensor's bytes, in pieces."""
    if isinstance(tensor, Stored):
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            for done in range(0, tensor.nbytes, BLOCK_BYTES):
                yield np.frombuffer(file.read(min(BLOCK_BYTES, tensor.nbytes - done)), np.uint8)
    elif tensor.dtype.bitwidth < 8:
        yield np.frombuffer(tensor.tobytes(), np.uint8)
    else:
        yield from (rows.ravel().view(np.uint8) for rows in row_blocks(tensor))


def row_blocks(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """The numbers of a tensor that is neither a scalar nor empty, some rows at a time."""
    read, count = _row_reader(tensor), tensor.shape.numpy()[0]
    step = max(1, BLOCK_BYTES * count // tensor.nbytes)
    for start in range(0, count, step):
        yield read(start, min(start + step, count))


def _row_reader(tensor: ir.TensorProtocol) -> Callable[[int, int], np.ndarray]:
    if isinstance(tensor, Stored):
        return tensor.rows
    if isinstance(tensor, RowByRow):
        readers = [_row_reader(source) for source in tensor.sources]
        return lambda start, stop: tensor.apply(*(read(start, stop) for read in readers))
    if isinstance(tensor, AfterZeros):
        rows, zeros = _row_reader(tensor.table), tensor.zeros
        return lambda start, stop: rows(start - 1, stop - 1) if start else np.concatenate([zeros, rows(0, stop - 1)])
    whole = tensor.numpy()
    return lambda start, stop: whole[start:stop]
