#pragma once
#include "kernels/common/tile_map.h"
#include "kernels/sequences/pages.h"

// The tokens of a page; the most heads of q for one of keys; and those with k and v.
enum { STEP_PAGE = 32, STEP_MOST_GROUP = 16, STEP_TOKEN_ROWS = STEP_MOST_GROUP + 2 };

typedef struct {
  tile_map maps[2];              // of the pools
  tide_heads pools[2], token[3]; // k and v; q, k and v
  tide_pages pages;
  const int32_t *starts, *counts;
  const double *frequencies;
  void *out;
  float scale_log2;
  int kv_heads, left;
  bool is_settled; // the pools and the table may be read at once, and no window decides the first page
} paged_step_params;
