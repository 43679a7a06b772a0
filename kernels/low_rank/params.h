#pragma once
#include "kernels/common/shared.h"

enum { LOW_RANK_THREADS = 256, LOW_RANK_TILE = 128, LOW_RANK_SLAB = 512, LOW_RANK_MOST = 32, LOW_RANK_PARTS = 8 };

// The columns of the gradient that one projection has, cut into slabs.
typedef struct {
  int first_column, columns, first_row, first_slab, slabs; // first_row: of its factor in b
} low_rank_part;

typedef struct {
  const void *grad, *low, *b; // [rows,stride], [rows,parts * rank] and [b_rows,rank]
  float *low_sums, *b_sums;   // [slabs,rows,rank] and [groups,b_rows,rank]
  void *low_grad;             // as low
  float *b_grad;              // as b, and added to
  int64_t rows, stride;
  int rank, b_rows, parts, slabs, groups, group_tiles;
  float scale;
  low_rank_part part[LOW_RANK_PARTS];
} low_rank_params;
