// Screening of matrices for what LAPACK's routines cannot take, the same on both devices.
#pragma once
#include "kernels/common/shared.h"

enum { BELOW = 1, DIAGONAL = 2, ABOVE = 4, WHOLE = 7 }; // parts of a matrix
enum { FINITE, NONZERO, ZERO };                         // what their elements must be

typedef struct {
  void *data; // [batches,columns,rows]
  int64_t count, columns, rows;
  int parts, demand;
  tide_fault_site fault;
} screen_params;

// Reports an element that fails the demand. Gives whether to zero it: an iteration may never end on NaN.
TIDE_INLINE bool screen_element(const screen_params *p, int64_t at, double value) {
  if (p->demand == FINITE ? fabs(value) < INFINITY : (value == 0) == (p->demand == ZERO)) return false;
  int64_t row = at % p->rows, column = at / p->rows % p->columns, size = p->rows * p->columns;
  if (p->parts & (row > column ? BELOW : row == column ? DIAGONAL : ABOVE))
    tide_report(p->fault, at / size + 1, p->count / size);
  return true;
}
