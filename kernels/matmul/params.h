#ifndef TIDE_MATMUL_PARAMS_H
#define TIDE_MATMUL_PARAMS_H

#include "kernels/common/shared.h"

enum { FEW_ROWS_THREADS = 256, FEW_ROWS_LOADS = 4 }; // the loads that a thread has in flight
enum { GELU_BACKWARD_THREADS = 256, GELU_BACKWARD_RESIDENT = 3 };

typedef struct {
  const void *x, *weight, *bias; // [rows,inputs], [outputs,inputs], and [outputs] or NULL
  void *y;                       // [rows,outputs]
  int64_t x_stride, weight_stride, y_stride, bias_stride;
  int inputs, outputs;
  bool weight_settled; // no kernel that may still be running writes it
} few_rows_params;

typedef struct {
  const void *grad, *x; // contiguous [rows,columns], as is out
  void *out, *partials; // the last is f32 [parts,columns]
  int64_t rows, columns, parts;
} gelu_backward_params;

#endif
