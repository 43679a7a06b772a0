// Grouped products on the CPU: one product for each group, of dense copies. No allocation depends on the offsets.
#include "kernels/experts/grouped.h"
#include "kernels/matmul/matmul.h"

static tide_tensor widened(const tide_tensor *x) {
  tide_dtype dtype = tide_accumulator(x->dtype);
  return x->dtype == dtype ? tide_contiguous(x) : tide_clone(x, dtype);
}

// [1,rows,width]
static tide_tensor dense_rows(const tide_tensor *x, const grouped_rows *from, int rows) {
  tide_tensor wide = widened(x);
  if (!from->picks) return tide_with_axis(&wide, 0);
  tide_tensor picked = tide_empty(TIDE_CPU, wide.dtype, TIDE_SHAPE(1, rows, from->width));
  int64_t bytes = from->width * tide_dtype_size(wide.dtype);
  for (int row = 0; row < rows && bytes > 0; row++)
    memcpy(picked.data + row * bytes, wide.data + picked_row(from, row) * bytes, (size_t)bytes);
  return picked;
}

static void linear(const grouped_product *g, const tide_tensor *left, const tide_tensor *sums) {
  tide_tensor weight = tide_transpose(&g->weight, 1, 2), out = tide_with_axis(sums, 0);
  if (weight.stride[2] == 1) {
    weight = widened(&weight);
  } else {
    weight = widened(&g->weight);
    weight = tide_transpose(&weight, 1, 2);
  }
  for (int group = 0; group < g->p.groups.count; group++) {
    tide_sequence rows = tide_sequence_at(&g->p.groups, group);
    tide_tensor c = tide_narrow(&out, 1, rows.start, rows.used), bias;
    if (g->p.bias) bias = tide_select(&g->bias, 0, group);
    tide_multiply(tide_narrow(left, 1, rows.start, rows.used), tide_narrow(&weight, 0, group, 1),
                  g->p.bias ? &bias : NULL, &c, false);
  }
}

static void outer(const grouped_product *g, const tide_tensor *left, const tide_tensor *sums) {
  tide_tensor columns = tide_transpose(left, 1, 2), right = dense_rows(&g->right, &g->p.right, g->p.groups.rows);
  for (int group = 0; group < g->p.groups.count; group++) {
    tide_sequence rows = tide_sequence_at(&g->p.groups, group);
    tide_tensor c = tide_narrow(sums, 0, group, 1);
    tide_multiply(tide_narrow(&columns, 2, rows.start, rows.used), tide_narrow(&right, 1, rows.start, rows.used), NULL,
                  &c, true);
  }
}

void tide_grouped_cpu(grouped_product *g) {
  check_groups(&g->p, 0, 1);
  tide_tensor left = dense_rows(&g->left, &g->p.left, g->p.groups.rows);
  tide_tensor sums = g->out.dtype == left.dtype ? g->out : tide_empty_like(&g->out, left.dtype);
  if (!g->p.adds) tide_fill(&sums, 0);
  (g->weight.storage ? linear : outer)(g, &left, &sums);
  if (sums.dtype != g->out.dtype) tide_copy(&g->out, &sums);
}
