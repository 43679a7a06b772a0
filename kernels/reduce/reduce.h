#ifndef TIDE_REDUCE_H
#define TIDE_REDUCE_H

#include "kernels/common/host.h"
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

#endif
