// cuBLAS. With MOCK_COMPUTE=1, a single product is computed: C = alpha * A B + beta * C, column by column.
//   MOCK_FP32_US=500  what a product costs more in float32 than in float16
#include <unistd.h>

#include "mock.h"

enum { FLOAT16 = 2, COMPUTE_16F = 64 };

int cublasCreate_v2(void **handle) { *handle = malloc(8); return 0; }
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }

typedef struct { int ta, tb, m, n, k, lda, ldb, ldc, half; float alpha, beta; const void *a, *b; void *c; } Product;
static void multiply(const void *arguments) {
  const Product *p = arguments;
  long cost = p->half ? 0 : setting("MOCK_FP32_US", 0);
  if (cost) usleep(cost);
  for (long j = 0; j < p->n; j++)
    for (long i = 0; i < p->m; i++) {
      float sum = 0;
      for (long l = 0; l < p->k; l++)
        sum += get(p->a, p->ta ? l + i * p->lda : i + l * p->lda, p->half) * get(p->b, p->tb ? j + l * p->ldb : l + j * p->ldb, p->half);
      put(p->c, i + j * p->ldc, p->half, p->alpha * sum + (p->beta ? p->beta * get(p->c, i + j * p->ldc, p->half) : 0));
    }
}

int cublasGemmEx(void *handle, int ta, int tb, int m, int n, int k, const void *alpha, const void *a, int a_type, int lda,
                 const void *b, int b_type, int ldb, const void *beta, void *c, int c_type, int ldc, int sums_in, int algorithm) {
  int half_factors = sums_in == COMPUTE_16F;
  Product p = {ta, tb, m, n, k, lda, ldb, ldc, c_type == FLOAT16, get(alpha, 0, half_factors), get(beta, 0, half_factors), a, b, c};
  mock_launch();
  if (setting("MOCK_COMPUTE", 0)) mock_submit(multiply, &p, sizeof p);
  return 0;
}
int cublasSgemm_v2(void *handle, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int lda, const float *b,
                   int ldb, const float *beta, float *c, int ldc) {
  return cublasGemmEx(handle, ta, tb, m, n, k, alpha, a, 0, lda, b, 0, ldb, beta, c, 0, ldc, 0, 0);
}
