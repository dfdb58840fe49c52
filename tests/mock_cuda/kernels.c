// The few kernels that compute: with matrix products, enough for a small network in float32 and float16.
#include <string.h>

#include "mock.h"

typedef enum { COPY, RELU, SUBTRACT } Operation;
typedef struct { Operation operation; int from_half, to_half; const void *x, *other; void *y; long count; } Kernel;

static void run(const void *arguments) {
  const Kernel *k = arguments;
  for (long i = 0; i < k->count; i++) {
    float x = get(k->x, i, k->from_half);
    if (k->operation == RELU && x < 0) x = 0;
    if (k->operation == SUBTRACT) x -= get(k->other, i, k->from_half);
    put(k->y, i, k->to_half, x);
  }
}

void compute(const char *name, void **arguments) {
  static const struct { const char *name; Kernel kernel; } known[] = {
      {"UnaryElementWiseIffNS0_7OP_Relu", {RELU, 0, 0}},
      {"UnaryElementWiseI6__halfS2_NS0_7OP_Relu", {RELU, 1, 1}},
      {"UnaryElementWiseIf6__halfNS0_7OP_Cast", {COPY, 0, 1}},
      {"UnaryElementWiseI6__halffNS0_7OP_Cast", {COPY, 1, 0}},
      {"BinaryElementWiseSimpleILb1ELb1EfffNS0_6OP_Sub", {SUBTRACT, 0, 0}},
  };
  for (int i = 0; i < sizeof known / sizeof *known; i++) {
    if (!strstr(name, known[i].name)) continue;
    Kernel k = known[i].kernel;
    void ***pointers = (void ***)arguments;
    int **counts = (int **)arguments;
    if (k.operation == SUBTRACT) k.x = *pointers[0], k.other = *pointers[1], k.y = *pointers[2], k.count = *counts[4];
    else k.x = *pointers[0], k.y = *pointers[1], k.count = *counts[3];
    mock_submit(run, &k, sizeof k);
  }
}
