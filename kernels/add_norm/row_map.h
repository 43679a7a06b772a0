#pragma once
#include "kernels/common/shared.h"

typedef struct {
  int64_t *map; // [entries]
  int *claimed; // [rows], 0 at first
  void *target; // [rows,columns], dense
  int64_t entries, rows, columns;
  tide_fault_site outside, repeated;
} row_map_params;

// Marks the row that an entry names as taken, or reports the entry and makes it -1.
TIDE_INLINE void claim_row(const row_map_params *p, int64_t entry) {
  int64_t row = p->map[entry];
  bool inside = row >= 0 && row < p->rows;
  if (row == -1 || (inside && TIDE_CLAIM(&p->claimed[row]))) return;
  tide_report(inside ? p->repeated : p->outside, row, p->rows);
  p->map[entry] = -1;
}
