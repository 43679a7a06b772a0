#pragma once
#include "kernels/sequences/sequences.h"

// The rows that a grouped product reads: those of a matrix, or those of it that `picks` names.
typedef struct {
  const void *data;
  int64_t stride;
  const int32_t *picks; // one for each grouped row, or NULL
  int count, width;     // of the matrix
} grouped_rows;

enum { GROUPED_TILE = 128, GROUPED_DEPTH_BYTES = 128, GROUPED_WARPS = 8, SCREEN_THREADS = 1024 };

typedef struct {
  tide_sequences groups;
  grouped_rows left, right; // only an outer product has a right side
  tide_strided weight;      // [groups,columns,left.width]
  const void *bias;         // contiguous [groups,columns], or NULL
  void *out;                // contiguous: [rows,columns], or from an outer product [groups,left.width,columns]
  int columns;
  bool adds, out_is_f32;
  tide_fault_site bad_pick;
} grouped_params;

// Reports the bad offsets and picks among those from `first` on, at every `step`.
TIDE_INLINE void check_groups(const grouped_params *p, int64_t first, int64_t step) {
  for (int64_t group = first; group <= p->groups.count; group += step) tide_sequence_at(&p->groups, (int)group);
  for (int side = 0; side < 2; side++) {
    const grouped_rows *rows = side ? &p->right : &p->left;
    for (int64_t row = first; rows->picks && row < p->groups.rows; row += step)
      if ((unsigned)rows->picks[row] >= (unsigned)rows->count) tide_report(p->bad_pick, rows->picks[row], rows->count);
  }
}

// A bad pick reads the last row.
TIDE_INLINE int picked_row(const grouped_rows *rows, int row) {
  if (!rows->picks) return row;
  unsigned pick = (unsigned)rows->picks[row], last = (unsigned)rows->count - 1;
  return (int)(pick < last ? pick : last);
}
