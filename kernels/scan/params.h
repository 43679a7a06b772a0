#pragma once

#include "kernels/common/shared.h"

enum { SCAN_SUM, SCAN_PRODUCT, SCAN_WEIGHTS }; // the last is a sum in which a negative value counts as NaN
enum { SCAN_WORDS = 4 };                       // of `totals`, for each published total

// A scan along the middle axis of contiguous [before,length,after], which has before x after lines.
typedef struct {
  const void *x;
  void *out;
  uint64_t *ticket, *totals; // zeros, if a line has several tiles; totals is [lines,2 x tiles,SCAN_WORDS]
  int64_t lines, length, after, tiles;
} scan_params;
