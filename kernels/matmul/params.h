#pragma once
#include "kernels/matmul/product_params.h"

enum { FEW_ROWS_THREADS = 256, FEW_ROWS_LOADS = 4 }; // the loads that a thread has in flight

typedef struct {
  const void *x, *weight, *bias; // [rows,inputs], [outputs,inputs], and [outputs] or NULL
  void *y;                       // [rows,outputs]
  int64_t x_stride, weight_stride, y_stride, bias_stride;
  int inputs, outputs;
} few_rows_params;

typedef struct {
  void *data;
  int64_t row_stride, column_stride;
} few_rows_operand;

typedef struct {
  tile_map x, weight[2];
  int rows, outputs, steps;
  bool is_settled; // no earlier kernel of the graph writes the weights
  few_rows_operand operand[PRODUCT_MAX_OPERANDS];
  map_number number[PRODUCT_MAX_NUMBERS];
} hopper_few_rows_params;
