"""Quantizes each model with onnxruntime's three quantizers, and with NNCF for OpenVINO. One that is there stays."""

import json
import logging
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks.accuracy.layout import MODEL, arguments, result_folder
from benchmarks.zoo.inputs import Feeds

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
PRODUCTS = ["MatMul", "Gemm"]


def _samples(source: Path) -> list[Feeds]:
    return [dict(np.load(path)) for path in sorted(source.parent.glob("*.npz"))]


def _is_transformer(source: Path) -> bool:
    return any(node.op_type == "Softmax" for node in onnx.load(source, load_external_data=False).graph.node)


def dynamic(source: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(source, target, op_types_to_quantize=PRODUCTS, per_channel=True, weight_type=QuantType.QInt8)


def static(source: Path, target: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    samples = iter(_samples(source))

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(samples, None)

    kinds = PRODUCTS if _is_transformer(source) else None
    quantize_static(
        source, target, Reader(), op_types_to_quantize=kinds, per_channel=True, activation_type=QuantType.QUInt8
    )


def weights_only(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    config = DefaultWeightOnlyQuantConfig(block_size=128, is_symmetric=True, accuracy_level=4, bits=8)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), bits=8, algo_config=config)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def with_nncf(source: Path, target: Path) -> None:
    import nncf
    import openvino

    samples, kind = _samples(source), nncf.ModelType.TRANSFORMER if _is_transformer(source) else None
    model = nncf.quantize(
        openvino.Core().read_model(source), nncf.Dataset(samples), model_type=kind, subset_size=len(samples)
    )
    openvino.save_model(model, target.with_suffix(".xml"), compress_to_fp16=False)


PEERS: dict[tuple[str, str], Callable[[Path, Path], None]] = {
    ("onnxruntime", "dynamic"): dynamic,
    ("onnxruntime", "static"): static,
    ("onnxruntime", "8-bit weights"): weights_only,
    ("OpenVINO", "NNCF int8"): with_nncf,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    real, out, models = arguments(__doc__)
    for model in models:
        for (who, setting), quantize in PEERS.items():
            if not ((folder := result_folder(out, who, setting, model)) / "seconds.json").exists():
                folder.mkdir(parents=True, exist_ok=True)
                start = time.monotonic()
                try:
                    quantize(real / model / MODEL, folder / MODEL)
                except Exception:  # A peer that fails has no entry in the race.
                    traceback.print_exc()
                (folder / "seconds.json").write_text(json.dumps(time.monotonic() - start))
