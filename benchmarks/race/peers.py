"""Optimizes one model with one peer, in a process of its own. A peer's imports count toward its cost."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from benchmarks.workspace import Workspace

if TYPE_CHECKING:
    import onnx

PEERS = ("ort", "onnxscript", "onnxslim", "onnxsim")
ORT_HINTS = {
    "minilm": ("bert", 12, 384),
    "bert": ("bert", 12, 768),
    "distilbert": ("bert", 12, 768),
    "t5enc": ("t5", 8, 512),
    "distilgpt2": ("gpt2", 12, 768),
    "smollm2": ("qwen3", 9, 576),
    "vit": ("vit", 12, 768),
    "dinov2": ("vit", 6, 384),
    "whisperenc": ("bart", 6, 384),
    "unet": ("unet", 0, 0),
}
"""What onnxruntime's optimizer must be told: the nearest model type that it knows, the heads and the hidden size."""
NO_HINTS = ("bert", 0, 0)


def optimize(peer: str, source: Path, target: Path, provider: str, precision: str) -> None:
    import onnx

    if peer == "ort":
        import onnxruntime
        from onnxruntime.transformers.optimizer import optimize_model

        # It imports torch only to ask whether the GPU is AMD's.
        sys.modules["torch"] = SimpleNamespace(version=SimpleNamespace(hip=None))  # type: ignore[assignment]
        if provider == "cuda":
            onnxruntime.preload_dlls()
        hints = ORT_HINTS.get(source.parent.name.partition("-")[0], NO_HINTS)
        fused = optimize_model(str(source), *hints, use_gpu=provider == "cuda")
        fused.topological_sort()
        model = fused.model
    elif peer == "onnxscript":
        import onnx_ir
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        graph, _ = optimize_for_ort(onnx_ir.load(source))
        if precision == "fp32":  # Its weights need never be in memory.
            return onnx_ir.save(graph, target, external_data=f"{target.name}.data")
        model = onnx_ir.to_proto(onnx_ir.external_data.load_to_model(graph))
    elif peer == "onnxslim":
        import onnxslim

        model = onnxslim.slim(str(source))
    else:
        import onnxsim

        model, _ = onnxsim.simplify(str(source))
    onnx.save(_halved(model, infer_shapes=peer == "ort") if precision == "fp16" else model, target)


def _halved(model: "onnx.ModelProto", infer_shapes: bool) -> "onnx.ModelProto":
    """Every peer gets onnxruntime's converter, which knows the operators that they write."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved = OnnxModel(model)
    halved.convert_float_to_float16(use_symbolic_shape_infer=infer_shapes, keep_io_types=True)
    halved.topological_sort()
    return halved.model


def main(workspace: Workspace, peer: str, model: str) -> None:
    target = workspace.optimized(peer, model)
    unfinished = target.parent.with_name(f".{model}")
    for folder in (target.parent, unfinished):
        shutil.rmtree(folder, ignore_errors=True)
    unfinished.mkdir(parents=True)
    optimize(peer, workspace.original(model), unfinished / target.name, workspace.provider, workspace.precision)
    unfinished.rename(target.parent)


if __name__ == "__main__":
    main(Workspace.from_argument(sys.argv[1]), *sys.argv[2:])
