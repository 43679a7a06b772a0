// LAPACK's routines on the GPU, through cuSOLVER and cuBLAS. Workspaces come from the pool.
#include "runtime/solver.h"

#include <cusolverDn.h>

#include "runtime/cuda/driver.h"
#include "runtime/storage.h"

static void *library;
static cusolverDnHandle_t solver;
static cublasHandle_t blas;

static void check(int status, const char *routine) {
  if (status != 0) tide_fail("%s failed with status %d", routine, status);
}

#define TEXT_OF(macro) TIDE_QUOTE(macro)
#define CALL(name, ...) check(((__typeof__(&(name)))tide_find_symbol(library, TEXT_OF(name)))(__VA_ARGS__), #name)
#define TYPED(prefix, name, ...) (f64 ? CALL(prefix##D##name, __VA_ARGS__) : CALL(prefix##S##name, __VA_ARGS__))
#define SOLVER(name, ...) TYPED(cusolverDn, name, solver, __VA_ARGS__)
#define BLAS(name, ...) TYPED(cublas, name, blas, __VA_ARGS__)

static void start(void) {
  static bool started;
  if (started) return;
  tide_gpu(); // a dry run may not have made the context and the stream yet
  // It depends on cuBLAS, whose symbols are then found through it.
  library = tide_open_library("libcusolver.so." TEXT_OF(CUSOLVER_VER_MAJOR),
                              "cannot load cuSOLVER; add the CUDA Toolkit's lib64 folder to LD_LIBRARY_PATH");
  tide_release_cache(TIDE_CUDA); // the libraries need memory of their own
  if (!solver) CALL(cusolverDnCreate, &solver);
  if (!blas) CALL(cublasCreate, &blas);
  CALL(cusolverDnSetStream, solver, tide_stream);
  CALL(cublasSetStream, blas, tide_stream);
  started = true;
}

// Solves for `count` matrices in one call, or else for the one at `index`.
static void solve(const tide_solver_call *c, int64_t index, int count, void *work, int *pivots) {
  static const float single = 1;
  static const double wide = 1;
  bool f64 = c->a.dtype == TIDE_F64, listed = c->a_list.storage;
  int n = (int)c->a.shape[1], k = (int)c->b.shape[1], bad_argument = 0, *info = tide_batch_entry(&c->info, index);
  void *a = tide_batch_entry(listed ? &c->a_list : &c->a, index);
  void *b = tide_batch_entry(listed ? &c->b_list : &c->b, index);
  const void *one = f64 ? (const void *)&wide : &single;
  cublasFillMode_t triangle = c->upper ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER;
  cublasDiagType_t diagonal = c->unit ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT;
  if (c->routine == TIDE_TRSM && listed) {
    BLAS(trsmBatched, CUBLAS_SIDE_LEFT, triangle, CUBLAS_OP_N, diagonal, n, k, one, a, n, b, n, count);
  } else if (c->routine == TIDE_TRSM) {
    BLAS(trsm_v2, CUBLAS_SIDE_LEFT, triangle, CUBLAS_OP_N, diagonal, n, k, one, a, n, b, n);
  } else if (listed) {
    BLAS(getrfBatched, n, a, n, pivots, info, count);
    BLAS(getrsBatched, CUBLAS_OP_N, n, k, a, n, pivots, b, n, &bad_argument, count);
  } else {
    SOLVER(getrf, n, n, a, n, work, pivots, info);
    SOLVER(getrs, CUBLAS_OP_N, n, k, a, n, pivots, b, n, info);
  }
}

void tide_gpu_solver(const tide_solver_call *c) {
  enum { MOST_AT_ONCE = 65535 }; // cuBLAS gives each matrix a place in a short dimension of its grid
  if (tide_compile_only) return;
  start();
  bool f64 = c->a.dtype == TIDE_F64;
  int m = (int)c->a.shape[2], n = (int)c->a.shape[1], k = (int)c->values.shape[1], size = 0;
  int64_t batches = c->a.shape[0], step = !c->a_list.storage ? 1 : batches < MOST_AT_ONCE ? batches : MOST_AT_ONCE;
  void *a = c->a.data, *values = c->values.data;
  signed char left = (signed char)(!c->vectors ? 'N' : c->b.shape[1] == m ? 'A' : 'S'), right = c->vectors ? 'A' : 'N';
  cusolverEigMode_t mode = c->vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
  cublasFillMode_t triangle = c->upper ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER;
  if (c->routine == TIDE_GESV && !c->a_list.storage) SOLVER(getrf_bufferSize, n, n, a, n, &size);
  if (c->routine == TIDE_GEQRF) SOLVER(geqrf_bufferSize, m, n, a, m, &size);
  if (c->routine == TIDE_ORGQR) SOLVER(orgqr_bufferSize, m, n, k, a, m, values, &size);
  if (c->routine == TIDE_GESVD) SOLVER(gesvd_bufferSize, m, n, &size);
  if (c->routine == TIDE_SYEVD) SOLVER(syevd_bufferSize, mode, triangle, n, a, n, values, &size);
  void *work = tide_empty(TIDE_CUDA, c->a.dtype, TIDE_SHAPE((int64_t)size + 1)).data;
  void *spare = tide_empty(TIDE_CUDA, c->a.dtype, TIDE_SHAPE(step, n)).data; // pivots, or what did not converge
  if (tide_dry_run) return;
  for (int64_t i = 0; i < batches; i += step) {
    int *info = tide_batch_entry(&c->info, i);
    a = tide_batch_entry(&c->a, i), values = tide_batch_entry(&c->values, i);
    if (c->routine == TIDE_GESV || c->routine == TIDE_TRSM)
      solve(c, i, (int)(batches - i < step ? batches - i : step), work, spare);
    if (c->routine == TIDE_GEQRF) SOLVER(geqrf, m, n, a, m, values, work, size, info);
    if (c->routine == TIDE_ORGQR) SOLVER(orgqr, m, n, k, a, m, values, work, size, info);
    if (c->routine == TIDE_GESVD)
      SOLVER(gesvd, left, right, m, n, a, m, values, tide_batch_entry(&c->b, i), m, tide_batch_entry(&c->right, i), n,
             work, size, spare, info);
    if (c->routine == TIDE_SYEVD) SOLVER(syevd, mode, triangle, n, a, n, values, work, size, info);
  }
}
