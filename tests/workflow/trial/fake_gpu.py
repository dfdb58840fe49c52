"""Real CPU sessions that keep the rules of CUDA graph replay, for tests that need a whole model's arithmetic.

The mock libraries show how onnxruntime's CUDA provider behaves, but compute only a few kernels.
"""

import time

from workflow.runtime.session import CPU, ort

CUDA = "CUDAExecutionProvider"


def install(replace, frozen=()):
    """`frozen` names inputs that a replay reads once, as it does those that a CPU node consumes."""
    on_host, bind_output = ort.OrtValue.ortvalue_from_numpy, ort.IOBinding.bind_output

    class Session(ort.InferenceSession):
        def __init__(self, path, options, providers, enable_fallback):
            super().__init__(path, options, providers=[CPU], enable_fallback=enable_fallback)
            self.provider, self.captured = providers[0][0], {}

        def get_providers(self):
            return [self.provider]

        def run(self, *arguments):
            time.sleep(0.002)  # the cost of launching kernels one by one
            return super().run(*arguments)

        def run_with_iobinding(self, binding, options):
            graph = options.get_run_config_entry("gpu_graph_id")
            if graph == "-1":
                time.sleep(0.002)
                return super().run_with_iobinding(binding)
            if graph not in self.captured:
                self.captured[graph] = binding
                for name in frozen:
                    binding.bind_cpu_input(name, binding._bound_inputs[name].numpy().copy())
            return super().run_with_iobinding(self.captured[graph])

    replace(ort, "InferenceSession", Session)
    replace(ort, "preload_dlls", lambda: None)
    replace(ort.OrtValue, "ortvalue_from_numpy", lambda array, device: on_host(array.copy()))
    replace(ort.IOBinding, "bind_output", lambda self, name, device: bind_output(self, name))
