#pragma once
#include "kernels/common/shared.h"
#include "kernels/common/tile_map.h"

enum { MLP_ROWS = 128, MLP_COLUMNS = 192, MLP_DEPTH = 64, MLP_STAGES = 4 };
enum { MLP_THREADS = 480, MLP_SHARED_BYTES = 211 << 10 };

typedef struct {
  tile_map a, b;     // [rows,depth]; forward [columns,depth], and backward [depth,columns]
  void *out, *slope; // contiguous [rows,columns]; forward may have no slope
  const void *bias;  // forward, or NULL
  float *partials;   // backward, or NULL: the sums of out's columns over each MLP_ROWS / 2 rows
  int rows, columns, depth;
} gelu_product_params;
