// Matrix products through OpenBLAS, which is loaded on first use because it starts threads.
#include <cblas.h>

#include "kernels/matmul/matmul.h"

void tide_cpu_gemm(const tide_gemm *gemm) {
  static __typeof__(&cblas_sgemm) sgemm;
  static __typeof__(&cblas_dgemm) dgemm;
  if (!dgemm) {
    void *library = tide_open_library("libopenblas.so.0", "cannot load OpenBLAS; install the libopenblas0 package");
    sgemm = (__typeof__(sgemm))tide_find_symbol(library, "cblas_sgemm");
    dgemm = (__typeof__(dgemm))tide_find_symbol(library, "cblas_dgemm");
  }
  const struct tide_gemm_problem *p = &gemm->problem;
  enum CBLAS_TRANSPOSE a_order = p->a.transposed ? CblasTrans : CblasNoTrans;
  enum CBLAS_TRANSPOSE b_order = p->b.transposed ? CblasTrans : CblasNoTrans;
  for (int64_t i = 0; i < p->batches; i++) {
#define MULTIPLY(function, type)                                                                                       \
  function(CblasRowMajor, a_order, b_order, (int)p->m, (int)p->n, (int)p->k, 1,                                        \
           (const type *)gemm->a + i * p->a.batch_stride, (int)p->a.leading,                                           \
           (const type *)gemm->b + i * p->b.batch_stride, (int)p->b.leading, (type)p->accumulate,                      \
           (type *)gemm->c + i * p->c.batch_stride, (int)p->c.leading)
    if (p->dtype == TIDE_F32)
      MULTIPLY(sgemm, float);
    else
      MULTIPLY(dgemm, double);
  }
}
