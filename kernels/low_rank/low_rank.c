// The gradients of an adapter's second product. Part i of its result, `counts[i]` columns from `firsts[i]`, is `scale`
// times part i of low's columns by part i of b's rows, transposed.
#include "kernels/elementwise/copy.h"
#include "kernels/low_rank/params.h"

typedef struct {
  const tide_tensor *grad, *low, *b;
  tide_tensor *b_grad;
  tide_integers firsts, counts;
  double scale;
} low_rank_args;

static int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

static void by_products(const low_rank_args *a, const tide_tensor *low_grad) {
  int64_t rank = a->b->shape[1], row = 0;
  if (a->low->shape[1] > a->counts.count * rank) tide_fill(low_grad, 0);
  tide_tensor scaled_low = TIDE_APPLY("mul", {"x", a->low}, {"y", .number = a->scale});
  tide_tensor scaled_b = TIDE_APPLY("mul", {"x", a->b}, {"y", .number = a->scale});
  for (int i = 0; i < a->counts.count; row += a->counts.at[i++]) {
    tide_tensor grad = tide_narrow(a->grad, 1, a->firsts.at[i], a->counts.at[i]), columns = tide_transpose(&grad, 0, 1);
    tide_tensor low = tide_narrow(&scaled_low, 1, i * rank, rank), to = tide_narrow(low_grad, 1, i * rank, rank);
    tide_tensor b = tide_narrow(&scaled_b, 0, row, a->counts.at[i]);
    tide_tensor sums = tide_narrow(a->b_grad, 0, row, a->counts.at[i]);
    tide_tensor product = TIDE_APPLY("matmul", {"a", &grad}, {"b", &b});
    tide_copy(&to, &product);
    TIDE_APPLY("matmul", {"a", &columns}, {"b", &low}, {"into", &sums});
  }
}

// False if the kernel does not apply.
static bool in_one_pass(const low_rank_args *a, const tide_tensor *low_grad) {
  enum { VECTOR = 8, PADDED_TILE = LOW_RANK_TILE + VECTOR, PADDED_RANK = LOW_RANK_MOST + VECTOR };
  enum { SHARED_BYTES = 2 * (LOW_RANK_SLAB * PADDED_TILE + (LOW_RANK_SLAB + 2 * LOW_RANK_TILE) * PADDED_RANK) };
  const tide_tensor *grad = a->grad;
  int64_t rows = grad->shape[0], rank = a->b->shape[1];
  bool fits = grad->device == TIDE_CUDA && tide_dtype_size(grad->dtype) == 2 && rows > 0 && rows < INT32_MAX / 2 &&
              grad->shape[1] < INT32_MAX / 2 && rank % VECTOR == 0 && rank <= LOW_RANK_MOST &&
              a->low->shape[1] == a->counts.count * rank && tide_gpu()->shared_bytes >= SHARED_BYTES &&
              tide_is_contiguous(a->low) && tide_is_contiguous(a->b);
  const tide_tensor *moved[] = {grad, a->low, a->b, a->b_grad};
  for (int i = 0; i < 4; i++) fits = fits && tide_rows_aligned(moved[i], TIDE_VECTOR_BYTES);
  for (int i = 0; i < a->counts.count; i++) fits = fits && (a->firsts.at[i] | a->counts.at[i]) % VECTOR == 0;
  if (!fits) return false;

  low_rank_params p = {grad->data,
                       a->low->data,
                       a->b->data,
                       .low_grad = low_grad->data,
                       .b_grad = (float *)a->b_grad->data,
                       .rows = rows,
                       .stride = grad->stride[0],
                       .rank = (int)rank,
                       .parts = a->counts.count,
                       .scale = (float)a->scale};
  for (int i = 0; i < p.parts; i++) {
    int columns = (int)a->counts.at[i];
    p.part[i] = (low_rank_part){(int)a->firsts.at[i], columns, p.b_rows, p.slabs, (int)pieces(columns, LOW_RANK_SLAB)};
    p.b_rows += columns, p.slabs += p.part[i].slabs;
  }
  int64_t tiles = pieces(rows, LOW_RANK_TILE), resident_groups = tide_gpu()->multiprocessors / p.slabs;
  p.group_tiles = (int)pieces(tiles, resident_groups > 0 ? resident_groups : 1);
  p.groups = (int)pieces(tiles, p.group_tiles);
  p.low_sums = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p.slabs, rows, rank)).data;
  p.b_sums = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p.groups, p.b_rows, rank)).data;
  tide_kernel kernel = {"kernels/low_rank/low_rank.cu",
                        "low_rank_backward",
                        {TIDE_TYPE("T", grad->dtype), TIDE_INT("RANK", rank <= 16 ? 16 : LOW_RANK_MOST)},
                        .blocks = (int64_t)p.slabs * p.groups,
                        .threads = LOW_RANK_THREADS,
                        .shared_bytes = SHARED_BYTES,
                        .tuned = tide_gpu()->architecture <= 90}; // later cards' code spills a few words
  tide_launch(&kernel, &p);
  kernel.entry = "add_partial_sums", kernel.shared_bytes = 0;
  kernel.blocks = pieces((tide_count(a->b) + tide_count(a->low)) / 4, LOW_RANK_THREADS);
  tide_launch(&kernel, &p);
  return true;
}

// Gives low's gradient, and adds b's to b_grad. Columns of low beyond the parts get zeros.
static void low_rank_backward(const low_rank_args *a, tide_tensor *results) {
  const tide_tensor *grad = a->grad, *low = a->low, *b = a->b;
  tide_check_floating(grad, "grad");
  tide_check_same_dtype(grad, "grad", low, "low"), tide_check_same_dtype(grad, "grad", b, "b");
  if (a->counts.count < 1 || a->firsts.count != a->counts.count)
    tide_fail("firsts and counts must have an entry for each part");
  if (grad->rank != 2 || low->rank != 2 || b->rank != 2 || low->shape[0] != grad->shape[0] || b->shape[1] < 1 ||
      low->shape[1] / a->counts.count < b->shape[1])
    tide_fail("grad %s, low %s and b %s must be [rows,outputs], [rows,parts * rank] and [columns,rank]",
              TIDE_SHAPE_TEXT(grad), TIDE_SHAPE_TEXT(low), TIDE_SHAPE_TEXT(b));
  int64_t columns = 0;
  for (int i = 0; i < a->counts.count; columns += a->counts.at[i++]) {
    if (a->firsts.at[i] < columns || a->counts.at[i] < 1 || a->counts.at[i] > grad->shape[1] - a->firsts.at[i])
      tide_fail("part %d must lie among the columns of grad %s", i + 1, TIDE_SHAPE_TEXT(grad));
  }
  tide_check_sizes(b, "b", TIDE_SHAPE(columns, b->shape[1]));
  tide_check_buffer(a->b_grad, "b_grad", tide_accumulator(b->dtype), 2, b->shape);
  results[0] = tide_empty_like(low, low->dtype);
  if (!in_one_pass(a, &results[0])) by_products(a, &results[0]);
}
TIDE_OP(low_rank_backward, low_rank_args, TIDE_ARG(grad), TIDE_ARG(low), TIDE_ARG(b), TIDE_ARG(b_grad),
        TIDE_ARG(firsts), TIDE_ARG(counts), TIDE_ARG(scale))
