"""Notes what the figures are measured on, and fails at once if the provider does not work there."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort

from benchmarks.race.contestants import PROVIDERS, load, tensorrt_loads
from benchmarks.workspace import Workspace, write_json

PACKAGES = {"zoofuse", "onnxruntime", "onnxruntime-gpu", "onnx", "ray", "onnxscript", "onnxsim", "onnxslim"}
PRODUCT = '<ir_version: 8, opset_import: ["": 17]> square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }'


def describe_host() -> dict[str, object]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {found.name: found.version for found in metadata.distributions() if found.name in PACKAGES}
    return {
        "processor": f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}",
        "Python": platform.python_version(),
        **dict(sorted(installed.items())),
    }


def describe_gpu() -> dict[str, object]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return {
        "GPU and driver": subprocess.check_output(query, text=True).strip() if shutil.which(query[0]) else "unknown",
        "cuDNN": ctypes.CDLL("libcudnn.so.9").cudnnGetVersion(),
        "TensorRT": "loads" if tensorrt_loads() else "does not load",
    }


def main(workspace: Workspace) -> None:
    if workspace.provider == "cuda":
        ort.preload_dlls()
    try:
        session = load(onnx.parser.parse_model(PRODUCT).SerializeToString(), [(PROVIDERS[workspace.provider], {})])
        session.run(None, {"x": np.eye(8, dtype=np.float32)})
    finally:
        print("NVIDIA's libraries:", *sorted(set(re.findall(r"/\S*/libcu\S+", Path("/proc/self/maps").read_text()))))
    write_json(workspace.result("machine"), describe_host() | (describe_gpu() if workspace.provider == "cuda" else {}))


if __name__ == "__main__":
    main(Workspace.from_argument(sys.argv[1]))
