"""Reads samples that are arrays already: `*.npz` files and `test_data_set_*` folders."""

import io
import math
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx

from workflow.trial.errors import SampleError
from workflow.trial.inputs.feeds import Feeds, MisfitError
from workflow.trial.inputs.limits import check_byte_count
from workflow.trial.inputs.signature import Signature

STRING_OVERHEAD_BYTES = 64
"""onnxruntime takes each string as a Python object."""
MAX_HEADER_BYTES = 2**14


def read_archive(path: Path, signature: Signature) -> Feeds:
    input_dtypes = _get_input_dtypes(signature)
    with zipfile.ZipFile(path) as archive:
        members = {
            name: member for member in archive.namelist() if (name := member.removesuffix(".npy")) in input_dtypes
        }
        byte_count = 0
        for name, member in members.items():
            with archive.open(member) as file:
                byte_count += _count_bytes(*_read_header(io.BytesIO(file.read(MAX_HEADER_BYTES))), input_dtypes[name])
        check_byte_count("its arrays", byte_count)
        arrays = {}
        for name, member in members.items():
            with archive.open(member) as file:
                arrays[name] = np.lib.format.read_array(file)
        return arrays


def read_folder(path: Path, signature: Signature) -> Feeds:
    files = [file for file in path.iterdir() if re.fullmatch(r"input_.*\.pb", file.name)]
    check_byte_count("its files", sum(file.stat().st_size for file in files))
    input_dtypes, arrays, byte_count = _get_input_dtypes(signature), {}, 0
    for index, file in enumerate(sorted(files, key=lambda file: (len(file.name), file.name))):
        if index < len(signature.inputs) and signature.inputs[index].containers:
            raise MisfitError(f"`{signature.inputs[index]}` is no tensor: save it in an .npz file, its items stacked")
        tensor = onnx.load_tensor(file)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise SampleError("its tensors point to other files")
        name, dtype = tensor.name or f"arr_{index}", onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if dtype.kind == "O":  # conversion pads every string to the longest
            dtype = np.dtype((np.str_, max(map(len, tensor.string_data), default=0)))
        byte_count += _count_bytes(tuple(tensor.dims), dtype, input_dtypes.get(name))
        check_byte_count("its arrays", byte_count)
        arrays[name] = onnx.numpy_helper.to_array(tensor)
    return arrays


def _get_input_dtypes(signature: Signature) -> dict[str, np.dtype | None]:
    """Return the element type for each name that a sample's array may have."""
    positional = {f"arr_{index}": port.dtype for index, port in enumerate(signature.inputs)}
    return positional | {port.name: port.dtype for port in signature.inputs + signature.overridable}


def _read_header(file: io.BytesIO) -> tuple[tuple[int, ...], np.dtype]:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(
        file
    )
    return shape, dtype


def _count_bytes(shape: tuple[int, ...], stored_dtype: np.dtype, input_dtype: np.dtype | None) -> int:
    """Return the size of an array as it is stored, or after its conversion to `input_dtype` if that is larger."""
    item_size = max(stored_dtype.itemsize, 1 if input_dtype is None else input_dtype.itemsize)
    return abs(math.prod(shape)) * (item_size + STRING_OVERHEAD_BYTES * (stored_dtype.kind in "OSU"))
