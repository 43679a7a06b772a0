#pragma once
#include "kernels/common/shared.h"

enum { TARGET_THREADS = 256 };

typedef struct {
  const void *targets;
  int32_t *ids;
  int64_t count, classes, ignore;
  tide_fault_site fault;
} target_params;

TIDE_INLINE void check_target(const target_params *p, int64_t i, int64_t target) {
  bool in_range = target >= 0 && target < p->classes;
  if (!in_range && target != p->ignore) tide_report(p->fault, target, p->classes);
  p->ids[i] = in_range && target != p->ignore ? (int32_t)target : -1;
}
