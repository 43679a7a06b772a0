#pragma once
#include "kernels/elementwise/params.h"

// Rows of the statistics. The largest logit and the logarithm stay apart, as their sum would round the logarithm away.
enum { ROW_LOSS, ROW_COUNTED, ROW_MAX, ROW_LOG_SUM, ROW_STATISTICS };

typedef struct {
  tide_strided logits, out;   // [rows,classes]; out is the logits' gradient, and may be the logits
  tide_strided targets, grad; // [rows]
  tide_strided statistics;    // [ROW_STATISTICS,rows]
  int64_t rows, classes, ignore;
  tide_fault_site fault;
  double smoothing, spread;    // the share of the target that goes to all classes alike, and each one's part of it
  double softcap, per_softcap; // 0 for none; its reciprocal
} cross_entropy_params;

// The target, or -1 if its row does not count.
TIDE_INLINE int64_t counted_target(const cross_entropy_params *p, int64_t target) {
  if (target == p->ignore) return -1;
  if (target >= 0 && target < p->classes) return target;
  tide_report(p->fault, target, p->classes);
  return -1;
}

enum { TARGET_THREADS = 256, ODDS_THREADS = 256, CURVE_MAX_NUMBERS = 28 };

typedef struct {
  cross_entropy_params loss; // with contiguous targets, and no other tensor
  int32_t *ids;
} target_params;

typedef struct {
  cross_entropy_params loss;
  const void *x, *weight; // dense rows
  void *scaled_x;
  float *shifts; // what the epilogue adds to each logit of a row, in base 2
  float *target_slopes, *sums, *scales;
  int32_t *ids, *offsets; // the second of two offsets ends the rows that are redone
  bool *redone;
  int64_t width, padded_classes;
  map_number number[CURVE_MAX_NUMBERS + 3]; // the curve's, then the softcap, its reciprocal and the classes
} odds_params;
