#pragma once
#include "kernels/elementwise/copy.h"

enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, REDUCE_SQUARES, REDUCE_EXPONENTIALS };

typedef struct {
  int kind;
  tide_tensor x;
  unsigned axes;      // a bit for each that is reduced
  tide_tensor values; // contiguous
  tide_tensor extra;  // likewise, if wanted: the places of extremes, or the means that squares are centred on
  double divisor;     // for a sum, 1 or the count
  bool accumulate, centred;
  bool root; // of the quotient
} reduction;

void tide_reduce_cpu(const reduction *r);

void tide_reduce(const reduction *r);
// Sums the middle axis of [before,length,after] into `sums`, which is contiguous.
void tide_sum_into(const tide_tensor *sums, const tide_tensor *x, bool accumulate);
