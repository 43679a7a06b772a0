#pragma once
#include "kernels/matmul/product_params.h"

enum { FEW_ROWS_THREADS = 256, FEW_ROWS_LOADS = 4 };      // the loads that a thread has in flight
enum { FEW_ROWS_WIDTH = 4 };                              // the columns of a thread in Hopper's epilogue
enum { FEW_ROWS_PART = 64, FEW_ROWS_HEADROOM = 1 << 16 }; // see `squares` in product.h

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
  int rows, tile_rows, outputs, steps, parts;
  bool is_settled; // no earlier kernel of the graph writes the weights
  double *squares;
  const double *x_squares;
  double per_input, eps;
  few_rows_operand operand[PRODUCT_MAX_OPERANDS];
  map_number number[PRODUCT_MAX_NUMBERS];
} hopper_few_rows_params;
