"""CUDA's libraries on host memory, so that onnxruntime's real CUDA provider runs on a machine with no GPU.

The provider's input checks, choice of kernels, placement of nodes, use of memory and graph capture are real. Most
kernels compute nothing. The C files list the switches and the counters.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
HEADERS = ("nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*")
LIBRARIES = {  # name: (the functions that belong to it, the files with those that do more than report success)
    "libcudart.so.13": ("_*cuda[A-Z].*", ["runtime.c", "kernels.c"]),
    "libcudnn.so.9": ("cudnn[A-Z].*", ["cudnn.c"]),
    "libcublas.so.13": ("cublas(?!Lt).*", ["cublas.c"]),
    "libcublasLt.so.13": ("cublasLt.*", []),
    "libcurand.so.10": ("curand.*", []),
    "libcuda.so.1": ("cu[A-Z].*", ["driver.c"]),
}
ARCHITECTURES = (75, 80, 89, 90)


def provider_library():
    return Path(importlib.util.find_spec("onnxruntime").origin).with_name("capi") / "libonnxruntime_providers_cuda.so"


def obstacle():
    """Why the mock cannot be built here, if it cannot."""
    if not provider_library().exists():
        return "the installed onnxruntime has no CUDA provider"
    missing = [tool for tool in ("cc", "nm") if not shutil.which(tool)]
    return f"the mock CUDA libraries need `{missing[0]}`" if missing else None


@functools.cache
def libraries():
    """The folder of the mock libraries. They are built once for each version of their sources and of the provider."""
    home = Path(os.environ.get("ZOOFUSE_MOCK_CUDA_HOME", Path(sys.prefix, "mock-cuda")))
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    folder = home / hashlib.sha256(sources + b"%d" % provider_library().stat().st_size).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcudnn.so").exists():
            _build(folder, _headers(home))
    return folder


def environment(sm=90):
    """The variables under which a new process sees one mock GPU of that architecture."""
    return {"LD_LIBRARY_PATH": str(libraries()), "MOCK_SM": str(sm)}


def counter(name, library="libcudart.so.13"):
    """One of the mock's variables, for a process that runs on it. Read and set it through `.value`."""
    return (ctypes.c_long if name == "bytes_held" else ctypes.c_int).in_dll(ctypes.CDLL(library), name)


def _headers(home):
    """Kept out of the environment, where onnxruntime would find the real runtime library that comes with them."""
    include = home / "headers/nvidia/cu13/include"
    if not include.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", home / "headers"]
        subprocess.run([*install, *HEADERS], check=True)
    return include


def _build(folder, include):
    provider = provider_library()
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", "--format=just-symbols", provider], text=True)
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())  # cuDNN is opened at run time
    wanted = {name.partition("@")[0] for name in linked.split()} | {name.decode() for name in looked_up}
    for library, (pattern, files) in LIBRARIES.items():
        names = sorted(name for name in wanted if re.fullmatch(pattern, name))
        (folder / "rest.c").write_text(
            "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
        )
        (folder / "versions").write_text(f"{library} {{ global: *; }};")
        flags = ["-shared", "-fPIC", "-O1", "-w", f"-I{include}", f"-Wl,-soname,{library},--version-script,versions"]
        sources = ["rest.c", *(HERE / file for file in files), *(["libcudart.so.13"] if "cublas.c" in files else [])]
        subprocess.run(["cc", *flags, *sources, "-o", library], cwd=folder, check=True)
    (folder / "libcudnn.so").symlink_to("libcudnn.so.9")
