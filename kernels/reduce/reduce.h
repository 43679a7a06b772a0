#ifndef TIDE_REDUCE_H
#define TIDE_REDUCE_H

#include "kernels/elementwise/copy.h"
#include "kernels/reduce/params.h"

typedef struct {
  int kind;
  tide_tensor x;               // [before,length,after]
  tide_tensor values, indices; // contiguous, with before * after elements; indices may be missing
  double divisor;
  bool accumulate;
  bool root;             // of the quotient
  const double *centres; // NULL, or one for each of the values, which must be f64; subtracted from the entries
} reduction;

void tide_reduce_cpu(const reduction *r);

// Sums the middle axis of [before,length,after] into `sums`, which is contiguous.
void tide_sum_into(const tide_tensor *sums, const tide_tensor *x, bool accumulate);

#endif
