"""For serving hosts: pull a published zoo, and open its models as they were verified and timed.

    zoofuse.pull("s3://models/optimized", "served")
    model = zoofuse.open_model("served/zoo/bert/model.onnx")

Each name is imported at its first use, so `pull` needs no onnxruntime, and `open_model` loads no S3 client.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workflow import __version__

if TYPE_CHECKING:
    from workflow.architecture import ArchitectureError
    from workflow.client import PullError, PullResult, pull
    from workflow.client.follower import Follower
    from workflow.runtime import Model, OldRuntimeError, ProviderError, open_model
    from workflow.spec.errors import WorkflowError

__all__ = [
    "ArchitectureError",
    "Follower",
    "Model",
    "OldRuntimeError",
    "ProviderError",
    "PullError",
    "PullResult",
    "WorkflowError",
    "__version__",
    "open_model",
    "pull",
]

_HOMES = {
    "workflow.architecture": ("ArchitectureError",),
    "workflow.client": ("PullError", "PullResult", "pull"),
    "workflow.client.follower": ("Follower",),
    "workflow.runtime": ("Model", "OldRuntimeError", "ProviderError", "open_model"),
    "workflow.spec.errors": ("WorkflowError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'zoofuse' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
