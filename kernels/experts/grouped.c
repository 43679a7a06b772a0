// Products of rows that lie in groups, such as the tokens of each expert. The host never reads where the groups end.
#include "kernels/experts/grouped.h"

enum { MOST_ROWS = 1 << 30 }; // of any side, so that a tile past the end still has an int for its place

typedef struct {
  const tide_tensor *left, *right, *weight, *offsets, *bias, *left_picks, *right_picks;
  tide_tensor *into;
  int dtype;
  bool overwrite;
} grouped_args;

static tide_tensor dense(const tide_tensor *x) { return x ? tide_contiguous(x) : (tide_tensor){0}; }

// Gives the number of grouped rows.
static int64_t describe_rows(grouped_rows *rows, const tide_tensor *x, const char *name, const tide_tensor *picks) {
  tide_check_floating(x, name);
  if (x->dtype == TIDE_F64 && x->device == TIDE_CUDA)
    tide_fail("%s is f64, for which the GPU has no kernel; use f32, or the CPU", name);
  if (x->rank != 2) tide_fail("%s must be [total,in], got %s", name, TIDE_SHAPE_TEXT(x));
  if (!picks->storage) picks = NULL;
  int64_t count = picks ? tide_count(picks) : x->shape[0];
  if (tide_max(count, tide_max(x->shape[0], x->shape[1])) > MOST_ROWS)
    tide_fail("%s may have at most 2^30 rows and columns", name);
  if (count > 0 && x->shape[0] == 0) tide_fail("%s has no rows to pick", name);
  *rows = (grouped_rows){.picks = tide_counts(picks, "picks", count), (int)x->shape[0], (int)x->shape[1]};
  return count;
}

static void multiply(grouped_product *g) {
  if (tide_count(&g->out) == 0) return;
  g->p.out = g->out.data, g->p.columns = (int)g->out.shape[g->out.rank - 1], g->p.out_is_f32 = g->out.dtype == TIDE_F32;
  if (g->p.left.picks || g->p.right.picks)
    g->p.bad_pick = tide_fault_site_for(g->out.device, "picks holds %lld, out of range for %lld rows");
  if (g->out.device == TIDE_CPU)
    tide_grouped_cpu(g);
  else if (!tide_grouped_hopper(g))
    tide_grouped_mma(g);
}

// Each row of x, or each that is picked, by its group's weight. Rows past the last offset give zeros.
static void grouped_linear_forward(const grouped_args *a, tide_tensor *results) {
  const tide_tensor *x = a->left, *weight = a->weight;
  grouped_product g = {.left = *x, .weight = *weight, .offsets = dense(a->offsets), dense(a->left_picks)};
  int64_t rows = describe_rows(&g.p.left, x, "x", &g.left_picks);
  tide_check_same_dtype(x, "x", weight, "weight");
  if (weight->rank != 3 || weight->shape[2] != x->shape[1] || weight->shape[1] > MOST_ROWS)
    tide_fail("x %s and weight %s must be [total,in] and [groups,out,in]", TIDE_SHAPE_TEXT(x), TIDE_SHAPE_TEXT(weight));
  tide_check_sizes(a->offsets, "offsets", TIDE_SHAPE(weight->shape[0] + 1));
  g.p.groups = tide_sequences_of(1, rows, &g.offsets, NULL);
  if (a->bias) {
    tide_check_floating(a->bias, "bias"), tide_check_sizes(a->bias, "bias", 2, weight->shape);
    g.bias = a->bias->dtype == x->dtype ? tide_contiguous(a->bias) : tide_clone(a->bias, x->dtype);
    g.p.bias = g.bias.data;
  }
  g.out = results[0] = tide_empty(x->device, x->dtype, TIDE_SHAPE(rows, weight->shape[1]));
  multiply(&g);
}
TIDE_OP(grouped_linear_forward, grouped_args, TIDE_PARAMETER("x", left), TIDE_ARG(weight), TIDE_ARG(offsets),
        TIDE_PARAMETER("picks", left_picks, .optional = true), TIDE_OPTION(bias))

// left^T right over each group's rows, which is a weight's gradient. Half precision may give an f32 result, and `into`
// is added to in place of a result, or with `overwrite` written.
static void grouped_outer(const grouped_args *a, tide_tensor *results) {
  grouped_product g = {
      .left = *a->left, *a->right, .offsets = dense(a->offsets), dense(a->left_picks), dense(a->right_picks)};
  int64_t rows = describe_rows(&g.p.left, a->left, "left", &g.left_picks);
  int64_t others = describe_rows(&g.p.right, a->right, "right", &g.right_picks);
  tide_check_same_dtype(a->left, "left", a->right, "right");
  if (rows != others) tide_fail("left has %" PRId64 " rows, but right has %" PRId64, rows, others);
  g.p.groups = tide_sequences_of(1, rows, &g.offsets, NULL);
  tide_dtype dtype = a->into ? a->into->dtype : a->dtype >= 0 ? (tide_dtype)a->dtype : g.left.dtype;
  if (dtype != tide_accumulator(g.left.dtype) && (dtype != g.left.dtype || a->into))
    tide_fail("inputs of %s cannot give a result of %s", tide_dtype_names[g.left.dtype], tide_dtype_names[dtype]);
  int64_t shape[] = {g.p.groups.count, g.p.left.width, g.p.right.width};
  if (a->into) {
    tide_check_buffer(a->into, "into", dtype, 3, shape);
    if (tide_may_overlap(a->into, a->left) || tide_may_overlap(a->into, a->right)) tide_fail("into overlaps an input");
    g.out = *a->into, g.p.adds = !a->overwrite;
  } else {
    g.out = results[0] = tide_empty(g.left.device, dtype, 3, shape);
  }
  multiply(&g);
}
TIDE_OP(grouped_outer, grouped_args, TIDE_ARG(left), TIDE_ARG(right), TIDE_ARG(offsets), TIDE_OPTION(left_picks),
        TIDE_OPTION(right_picks), TIDE_OPTION(into), TIDE_OPTION(dtype, TIDE_DTYPES), TIDE_OPTION(overwrite))
