#include <stdlib.h>

typedef void (*Work)(const void *arguments);
void mock_submit(Work work, const void *arguments, size_t size);
void mock_launch(void);
void compute(const char *kernel, void **arguments);

static inline long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

// Elements of float32 or float16.
static inline float get(const void *data, long at, int half) { return half ? ((_Float16 *)data)[at] : ((float *)data)[at]; }
static inline void put(void *data, long at, int half, float x) {
  if (half) ((_Float16 *)data)[at] = x;
  else ((float *)data)[at] = x;
}
