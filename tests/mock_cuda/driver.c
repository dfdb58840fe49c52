#include <string.h>

int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "mock"); return 0; }

// onnxruntime looks these up as it loads TensorRT's attention kernels.
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuDeviceGetAttribute) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuLaunchCooperativeKernel) SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLinkAddData_v2) SUCCEEDS(cuLinkAddFile_v2)
SUCCEEDS(cuLinkComplete) SUCCEEDS(cuLinkCreate_v2) SUCCEEDS(cuLinkDestroy) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload)
