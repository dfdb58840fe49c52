"""Opens a published model with the options in its `.run.json`. Needs only numpy and onnxruntime.

model = open_model("zoo/bert/model.onnx")
outputs = model.run({"input_ids": ids, "attention_mask": mask})
"""

from workflow.runtime.model import Model, OldRuntimeError, open_model
from workflow.runtime.session import ProviderError

__all__ = ["Model", "OldRuntimeError", "ProviderError", "open_model"]
