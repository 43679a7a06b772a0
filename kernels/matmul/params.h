#pragma once
#include "kernels/common/shared.h"

enum { FEW_ROWS_THREADS = 256, FEW_ROWS_LOADS = 4 }; // the loads that a thread has in flight

typedef struct {
  const void *x, *weight, *bias; // [rows,inputs], [outputs,inputs], and [outputs] or NULL
  void *y;                       // [rows,outputs]
  int64_t x_stride, weight_stride, y_stride, bias_stride;
  int inputs, outputs;
} few_rows_params;
