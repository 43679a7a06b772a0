// Matrix products through cuBLASLt. It is column-major, so it is asked for c^T = b^T a^T.
//
// A problem starts with the heuristic's first choice. Once it is known to recur, the other choices are timed.
#include <cublasLt.h>
#include <math.h>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/table.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

// clang-format off
#define BLAS_SYMBOLS(X)                                                                                                \
  X(cublasLtCreate) X(cublasLtGetStatusString) X(cublasLtMatmul) X(cublasLtMatmulDescInit_internal)                    \
  X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutInit_internal) X(cublasLtMatrixLayoutSetAttribute)           \
  X(cublasLtMatmulPreferenceInit_internal) X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic)
// clang-format on

static struct blas_symbols { BLAS_SYMBOLS(TIDE_DECLARE_SYMBOL) } blas;
static cublasLtHandle_t handle;
static void *workspace;

enum { WORKSPACE_BYTES = 32 << 20, CANDIDATES = 8, USES_BEFORE_TUNING = 32, TUNING_ROUNDS = 3 };
static const double LEAST_FLOPS_TO_TUNE = 1e8, FLOPS_PER_TIMING = 5e10;

typedef struct {
  struct tide_gemm_problem problem;
  int64_t has_bias, scales, deterministic, alignment[3];
} plan_key;

typedef struct {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, c;
  cublasLtMatmulAlgo_t algorithm;
  int64_t uses;
  bool tuned;
} plan;

static void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) tide_fail("cuBLASLt failed: %s", blas.cublasLtGetStatusString(status));
}

#define SET(object_type, object, attribute, value)                                                                     \
  check(blas.cublasLt##object_type##SetAttribute(object, attribute, &(value), sizeof(value)))

static void start(void) {
  if (workspace) return;
  void *library = tide_open_library("libcublasLt.so." TIDE_CUDA_MAJOR,
                                    "cannot load cuBLASLt; add the CUDA Toolkit's lib64 folder to LD_LIBRARY_PATH");
  struct blas_symbols loaded;
  BLAS_SYMBOLS(TIDE_LOAD_SYMBOL)
  blas = loaded;
  tide_release_cache(TIDE_CUDA); // the library needs memory of its own
  if (!handle) check(blas.cublasLtCreate(&handle));
  workspace = tide_gpu_reserve(WORKSPACE_BYTES);
  if (!workspace) tide_fail("out of memory on cuda: no room for cuBLASLt's workspace");
}

static cudaDataType cuda_type(int64_t dtype) {
  if (tide_traits[dtype].cublas < 0) tide_fail("cuBLASLt cannot multiply %s", tide_dtype_names[dtype]);
  return (cudaDataType)tide_traits[dtype].cublas;
}

static void describe_matrix(cublasLtMatrixLayout_t matrix, int64_t dtype, int64_t rows, int64_t columns,
                            tide_matrix_layout layout, int32_t batches) {
  check(blas.cublasLtMatrixLayoutInit_internal(matrix, sizeof *matrix, cuda_type(dtype),
                                               (uint64_t)(layout.transposed ? rows : columns),
                                               (uint64_t)(layout.transposed ? columns : rows), layout.leading));
  if (batches == 1) return;
  SET(MatrixLayout, matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  SET(MatrixLayout, matrix, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride);
}

static void describe(plan *p, const plan_key *key) {
  const struct tide_gemm_problem *problem = &key->problem;
  tide_dtype sums = tide_accumulator((tide_dtype)problem->dtype);
  cublasComputeType_t compute = sums == TIDE_F64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  check(blas.cublasLtMatmulDescInit_internal(&p->operation, sizeof p->operation, compute, cuda_type(sums)));
  cublasOperation_t first = problem->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  cublasOperation_t second = problem->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = key->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_TRANSA, first);
  SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_TRANSB, second);
  SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  bool is_float8 = tide_is_float8((tide_dtype)problem->dtype);
  int8_t fast_sums = (int8_t)problem->fast_sums;
  if (is_float8) SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast_sums);
  int64_t b_dtype = is_float8 ? problem->b_dtype : problem->dtype;
  describe_matrix(&p->a, problem->dtype, problem->m, problem->k, problem->a, (int32_t)problem->batches);
  describe_matrix(&p->b, b_dtype, problem->k, problem->n, problem->b, (int32_t)problem->batches);
  describe_matrix(&p->c, problem->c_dtype, problem->m, problem->n, problem->c, (int32_t)problem->batches);
}

static int find_candidates(plan *p, const plan_key *key, int most, cublasLtMatmulHeuristicResult_t *candidates) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(blas.cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference));
  uint64_t workspace_bytes = WORKSPACE_BYTES;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; // partial sums stay in f32
  uint32_t a = (uint32_t)key->alignment[0], b = (uint32_t)key->alignment[1], c = (uint32_t)key->alignment[2];
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions);
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b);
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a);
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c);
  SET(MatmulPreference, &preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c);
  int count = 0;
  check(blas.cublasLtMatmulAlgoGetHeuristic(handle, &p->operation, &p->b, &p->a, &p->c, &p->c, &preference, most,
                                            candidates, &count));
  if (count == 0) tide_fail("cuBLASLt has no kernel for this shape");
  return count;
}

// A trial adds so small a share of the product that no sum changes, and so needs no memory of its own.
static cublasStatus_t multiply(plan *p, const cublasLtMatmulAlgo_t *algorithm, const tide_gemm *gemm, bool is_trial) {
  static const float single[] = {0, 1, 0x1p-60F};
  static const double wide[] = {0, 1, 0x1p-120};
  bool f64 = gemm->problem.dtype == TIDE_F64;
  int64_t accumulate = gemm->problem.accumulate, share = is_trial && accumulate ? 2 : 1;
  const void *alpha = f64 ? (const void *)&wide[share] : &single[share];
  const void *beta = f64 ? (const void *)&wide[accumulate] : &single[accumulate];
  return blas.cublasLtMatmul(handle, &p->operation, alpha, gemm->b, &p->b, gemm->a, &p->a, beta, gemm->c, &p->c,
                             gemm->c, &p->c, algorithm, workspace, WORKSPACE_BYTES, tide_stream);
}

static float time_candidate(plan *p, const cublasLtMatmulAlgo_t *algorithm, const tide_gemm *gemm, int runs) {
  static CUevent events[2];
  for (int i = 0; i < 2; i++)
    if (!events[i]) TIDE_DRIVER(cuEventCreate, &events[i], CU_EVENT_DEFAULT);
  // The first run loads the kernel, and keeps the GPU busy while the timed ones are queued.
  if (multiply(p, algorithm, gemm, true) != CUBLAS_STATUS_SUCCESS) return INFINITY;
  TIDE_DRIVER(cuEventRecord, events[0], tide_stream);
  for (int run = 0; run < runs; run++) check(multiply(p, algorithm, gemm, true));
  TIDE_DRIVER(cuEventRecord, events[1], tide_stream);
  TIDE_DRIVER(cuEventSynchronize, events[1]);
  float milliseconds = 0;
  TIDE_DRIVER(cuEventElapsedTime, &milliseconds, events[0], events[1]);
  return milliseconds;
}

static void tune(plan *p, const plan_key *key, const tide_gemm *gemm, double flops) {
  cublasLtMatmulHeuristicResult_t candidates[CANDIDATES];
  int count = find_candidates(p, key, CANDIDATES, candidates), best = 0;
  int runs = (int)fmin(ceil(FLOPS_PER_TIMING / flops), 8), rounds = flops > 10 * FLOPS_PER_TIMING ? 1 : TUNING_ROUNDS;
  float totals[CANDIDATES] = {0};
  for (int round = 0; round < rounds; round++) // interleaved, so that a drifting clock favours none
    for (int i = 0; i < count; i++) totals[i] += time_candidate(p, &candidates[i].algo, gemm, runs);
  for (int i = 1; i < count; i++)
    if (totals[i] < totals[best]) best = i;
  p->algorithm = candidates[best].algo;
}

static int64_t alignment_of(const void *data, tide_matrix_layout layout, int64_t dtype) {
  int64_t size = tide_dtype_size((tide_dtype)dtype);
  uint64_t bits = (uintptr_t)data | (uint64_t)(layout.leading * size) | (uint64_t)(layout.batch_stride * size) | 16;
  return (int64_t)(bits & -bits);
}

void tide_gpu_gemm(const tide_gemm *gemm) {
  static tide_table plans;
  if (tide_compile_only || tide_dry_run) return;
  start();
  const struct tide_gemm_problem *problem = &gemm->problem;
  plan_key key = {*problem,
                  gemm->bias != NULL,
                  (gemm->a_scale ? 1 : 0) + (gemm->b_scale ? 2 : 0),
                  tide_deterministic,
                  {alignment_of(gemm->a, problem->a, problem->dtype), alignment_of(gemm->b, problem->b, problem->dtype),
                   alignment_of(gemm->c, problem->c, problem->c_dtype)}};
  key.problem.accumulate = 0; // a first call may write a gradient that its graph adds to
  plan *p = tide_table_record(&plans, &key, sizeof key, sizeof *p);
  if (p->uses == 0) describe(p, &key);
  if (gemm->bias) SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm->bias);
  if (gemm->b_scale) SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm->b_scale);
  if (gemm->a_scale) SET(MatmulDesc, &p->operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm->a_scale);
  if (p->uses == 0) {
    cublasLtMatmulHeuristicResult_t first;
    find_candidates(p, &key, 1, &first);
    p->algorithm = first.algo;
  }
  double flops = 2.0 * (double)problem->m * (double)problem->n * (double)problem->k * (double)problem->batches;
  bool recurs = ++p->uses >= USES_BEFORE_TUNING || tide_inside_capture;
  if (recurs && !p->tuned && !tide_deterministic && !tide_graph_recording() && flops >= LEAST_FLOPS_TO_TUNE) {
    p->tuned = true;
    tune(p, &key, gemm, flops);
  }
  if (multiply(p, &p->algorithm, gemm, false) == CUBLAS_STATUS_SUCCESS) return;
  tide_reclaim_gpu_memory(); // it loads each kernel on first use, and does not say when that lacks memory
  check(multiply(p, &p->algorithm, gemm, false));
}
