#pragma once
#include "kernels/common/shared.h"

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
