// Linear systems and factorisations. Each op copies its matrices into the layout of runtime/solver.h, screens them, has
// LAPACK or cuSOLVER work on the copy, and copies the results back. Half precision goes through f32.
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/linalg/cpu.h"
#include "kernels/linalg/params.h"

enum { MOST_ELEMENTS = 1 << 28 }; // of one matrix: the libraries count workspaces of several times that in an int
enum { MOST_LISTED_SIZE = 256 };  // larger systems fill the GPU one at a time
#define WHICH " (matrix %lld of %lld)"

typedef struct {
  const tide_tensor *a, *b;
  bool upper, unitriangular, is_gradient, full_matrices, return_vectors, return_r;
  int mode;
} linalg_args;

static void screen(const tide_tensor *x, int parts, int demand, const char *fault) {
  screen_params p = {
      x->data, tide_count(x), x->shape[1], x->shape[2], parts, demand, tide_fault_site_for(x->device, fault)};
  if (x->device == TIDE_CUDA) {
    tide_launch(&(tide_kernel){"kernels/linalg/screen.cu",
                               "screen",
                               {TIDE_TYPE("T", x->dtype)},
                               .blocks = tide_ceil_div(p.count, TIDE_THREADS),
                               .threads = TIDE_THREADS},
                &p);
    return;
  }
  for (int64_t at = 0; at < p.count; at++)
    if (screen_element(&p, at, tide_read(x, at))) tide_write(x, at, 0);
  tide_raise_fault(TIDE_CPU);
}

static void run(tide_solver_call *call) {
  const tide_tensor *a = &call->a;
  if (tide_count(a) == 0) return;
  call->info = tide_zeros(a->device, TIDE_I32, TIDE_SHAPE(a->shape[0], 1, 1));
  (a->device == TIDE_CPU ? tide_cpu_solver : tide_gpu_solver)(call);
  if (call->routine >= TIDE_GESVD) screen(&call->info, WHOLE, ZERO, "the iteration did not converge" WHICH);
}

// Gives the leading dimensions.
static tide_integers check_matrices(const tide_tensor *x, const char *name, bool square) {
  tide_check_floating(x, name);
  if (x->rank < 2 || (square && x->shape[x->rank - 2] != x->shape[x->rank - 1]))
    tide_fail("%s must be [...,%s,n], got %s", name, square ? "n" : "m", TIDE_SHAPE_TEXT(x));
  tide_integers batch = {0};
  tide_broadcast(&batch, x->rank - 2, x->shape);
  return batch;
}

static tide_tensor new_matrices(const tide_tensor *like, int64_t batches, int64_t columns, int64_t rows) {
  if ((double)rows * (double)columns > MOST_ELEMENTS)
    tide_fail("a matrix may have at most 2^28 elements, but one would be [%" PRId64 ",%" PRId64 "]", rows, columns);
  return tide_empty(like->device, tide_accumulator(like->dtype), TIDE_SHAPE(batches, columns, rows));
}

// Matrices that are stored by columns, as the view [batch...,rows,columns].
static tide_tensor by_rows(const tide_tensor *x, tide_integers batch) {
  batch.at[batch.count] = x->shape[1], batch.at[batch.count + 1] = x->shape[2];
  tide_tensor view = tide_reshape(x, batch.count + 2, batch.at);
  return tide_transpose(&view, batch.count, batch.count + 1);
}

static tide_tensor by_columns(const tide_tensor *x, tide_integers batch) {
  int64_t batches = 1;
  tide_check_shape(batch.count, batch.at);
  for (int axis = 0; axis < batch.count; axis++) batches *= batch.at[axis];
  tide_tensor copy = new_matrices(x, batches, x->shape[x->rank - 1], x->shape[x->rank - 2]);
  tide_tensor view = by_rows(&copy, batch);
  tide_copy(&view, x);
  return copy;
}

static tide_tensor screened(const tide_tensor *a, tide_integers batch, int parts) {
  tide_tensor copy = by_columns(a, batch);
  screen(&copy, parts, FINITE, "a holds NaN or infinity" WHICH);
  return copy;
}

static tide_tensor result_of(const tide_tensor *x, tide_integers batch, const linalg_args *args) {
  tide_tensor view = by_rows(x, batch);
  return tide_clone(&view, args->a->dtype);
}

static tide_tensor addresses(const tide_tensor *x) {
  tide_tensor list = tide_empty(x->device, TIDE_I64, TIDE_SHAPE(x->shape[0]));
  double step = (double)(x->stride[0] * tide_dtype_size(x->dtype));
  return tide_map(&map_ramp, (tide_operand[]){{NULL, (double)(uintptr_t)x->data}, {NULL, step}}, &list);
}

// A gradient in place of b is not screened: it passes NaN on, as all gradients do.
static tide_tensor solution(const linalg_args *args, tide_routine routine) {
  const tide_tensor *a = args->a, *b = args->b;
  tide_integers own = check_matrices(a, "a", true), batch = own;
  tide_check_same_dtype(a, "a", b, "b");
  if (b->rank < 2 || b->shape[b->rank - 2] != a->shape[own.count] || !tide_broadcast(&batch, b->rank - 2, b->shape))
    tide_fail("a %s and b %s must be [...,n,n] and [...,n,k]", TIDE_SHAPE_TEXT(a), TIDE_SHAPE_TEXT(b));
  tide_tensor x = by_columns(b, batch);
  if (tide_count(&x) == 0) return result_of(&x, batch, args);
  if (!args->is_gradient) screen(&x, WHOLE, FINITE, "b holds NaN or infinity" WHICH);
  // Stored by columns, all the right sides of a single a are one wide matrix.
  int64_t n = x.shape[2];
  bool shared = tide_count(a) == n * n && tide_count(&x) <= MOST_ELEMENTS;
  int parts = routine == TIDE_GESV ? WHOLE : (args->upper ? ABOVE : BELOW) | (args->unitriangular ? 0 : DIAGONAL);
  tide_solver_call call = {routine, screened(a, shared ? own : batch, parts),
                           shared ? tide_reshape(&x, TIDE_SHAPE(1, x.shape[0] * x.shape[1], n)) : x,
                           .upper = args->upper, .unit = args->unitriangular};
  if (a->device == TIDE_CUDA && call.a.shape[0] > 1 && n <= MOST_LISTED_SIZE)
    call.a_list = addresses(&call.a), call.b_list = addresses(&call.b);
  run(&call);
  screen(&call.a, parts & DIAGONAL, NONZERO, "a is singular" WHICH);
  return result_of(&x, batch, args);
}

static void solve(const linalg_args *args, tide_tensor *results) { results[0] = solution(args, TIDE_GESV); }
TIDE_OP(solve, linalg_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(is_gradient))

static void solve_triangular(const linalg_args *args, tide_tensor *results) { results[0] = solution(args, TIDE_TRSM); }
TIDE_OP(solve_triangular, linalg_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(upper), TIDE_OPTION(unitriangular),
        TIDE_OPTION(is_gradient))

// What a matrix with no elements has for its square factor.
static tide_tensor identities(const tide_tensor *like, int64_t columns, int64_t rows) {
  tide_tensor x = new_matrices(like, like->shape[0], columns, rows), diagonal = tide_select(&x, 2, 0);
  diagonal.stride[1] = rows + 1;
  tide_fill(&x, 0), tide_fill(&diagonal, 1);
  return x;
}

// Gives Q, and R with the Householder vectors still below its diagonal.
static void qr(const linalg_args *args, tide_tensor *results) {
  tide_integers batch = check_matrices(args->a, "a", false);
  tide_tensor a = screened(args->a, batch, WHOLE);
  int64_t m = a.shape[2], k = tide_min(m, a.shape[1]), columns = args->mode ? m : k;
  tide_tensor q = identities(&a, columns, m), scales = new_matrices(&a, a.shape[0], k, 1);
  run(&(tide_solver_call){TIDE_GEQRF, a, .values = scales});
  tide_tensor vectors = tide_narrow(&a, 1, 0, k), start = tide_narrow(&q, 1, 0, k), r = tide_narrow(&a, 2, 0, columns);
  tide_copy(&start, &vectors);
  if (k > 0) run(&(tide_solver_call){TIDE_ORGQR, q, .values = scales});
  results[0] = result_of(&q, batch, args);
  if (args->return_r) results[1] = result_of(&r, batch, args);
}
static const char *const qr_modes[] = {"reduced", "complete", NULL};
TIDE_OP(qr, linalg_args, TIDE_ARG(a), TIDE_OPTION(mode, .choices = qr_modes), TIDE_OPTION(return_r))

// Runs one of the iterations, and gives its values.
static tide_tensor spectrum(tide_solver_call *call, tide_integers batch, const linalg_args *args) {
  if (call->a.device == TIDE_CUDA && tide_inside_capture)
    tide_fail("cuSOLVER waits for the GPU in this op, so a captured function cannot hold it; call it outside");
  call->values = new_matrices(&call->a, call->a.shape[0], call->a.shape[1], 1);
  call->vectors = args->return_vectors;
  run(call);
  tide_tensor values = result_of(&call->values, batch, args);
  return tide_select(&values, batch.count, 0);
}

// Gives the singular values, then U and V^T. Those of a wide matrix are found from its transpose.
static void svd(const linalg_args *args, tide_tensor *results) {
  tide_integers batch = check_matrices(args->a, "a", false);
  bool wide = args->a->shape[batch.count] < args->a->shape[batch.count + 1];
  tide_tensor tall = tide_transpose(args->a, batch.count, batch.count + wide);
  tide_solver_call call = {TIDE_GESVD, screened(&tall, batch, WHOLE)};
  int64_t m = call.a.shape[2], n = call.a.shape[1];
  if (args->return_vectors)
    call.b = identities(&call.a, args->full_matrices ? m : n, m), call.right = identities(&call.a, n, n);
  results[0] = spectrum(&call, batch, args);
  if (!args->return_vectors) return;
  tide_tensor u = tide_transpose(&call.b, 1, 1 + wide), vt = tide_transpose(&call.right, 1, 1 + wide);
  results[1 + wide] = result_of(&u, batch, args), results[2 - wide] = result_of(&vt, batch, args);
}
TIDE_OP(svd, linalg_args, TIDE_ARG(a), TIDE_OPTION(full_matrices), TIDE_OPTION(return_vectors))

static void eigh(const linalg_args *args, tide_tensor *results) {
  tide_integers batch = check_matrices(args->a, "a", true);
  tide_solver_call call = {TIDE_SYEVD, screened(args->a, batch, DIAGONAL | (args->upper ? ABOVE : BELOW)),
                           .upper = args->upper};
  results[0] = spectrum(&call, batch, args);
  if (args->return_vectors) results[1] = result_of(&call.a, batch, args);
}
TIDE_OP(eigh, linalg_args, TIDE_ARG(a), TIDE_OPTION(upper), TIDE_OPTION(return_vectors))
