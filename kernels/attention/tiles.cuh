// Where a tile of queries or keys lies, and the steps that it takes over the other side.
#pragma once
#include "kernels/attention/params.h"
#include "kernels/common/device.cuh"

// The sequence that tile number `tile` of a head belongs to, and the tile's first row in it. A sequence's tiles are
// numbered from the end if `last_first`. The numbers that packed input leaves unused get a row past those owned.
struct Tile {
  attention_sequence s;
  int first;
};

TIDE_INLINE Tile find_tile(const attention_params &p, bool by_key, unsigned tile, int rows, bool last_first,
                           int group = 1) {
  int index = 0, count = 0;
  if (PACKED) {
    if (tile <= int(p.queries.count)) attention_sequence_at(&p, tile); // a search through bad offsets could miss them
    index = tide_bisect(by_key ? p.keys.offsets : p.queries.offsets, int(p.queries.count), tile, rows, 1);
  } else {
    count = ((by_key ? p.keys.rows : p.queries.rows) * group + rows - 1) / rows;
    index = tile / count;
  }
  Tile found = {attention_sequence_at(&p, index)};
  tide_sequence span = by_key ? found.s.k : found.s.q;
  unsigned place = tile - (PACKED ? span.start / rows + index : index * count);
  if (PACKED) count = (span.owned + rows - 1) / rows;
  found.first = (place >= count ? count : last_first ? count - 1 - place : place) * rows;
  return found;
}

// The columns that any of the rows from `first` to `last` reaches.
TIDE_INLINE attention_range reach_of_rows(const attention_params &p, const attention_sequence &s, bool by_key,
                                          int first, int last) {
  last = min(last, (by_key ? s.k.used : s.q.used) - 1);
  if (last < first) return {0, 0};
  return {attention_reach(&p, &s, by_key, first).first, attention_reach(&p, &s, by_key, last).end};
}

// The columns that all of them reach. Tiles inside this range need no hiding.
TIDE_INLINE attention_range common_reach(const attention_params &p, const attention_sequence &s, bool by_key, int first,
                                         int last) {
  if (last >= (by_key ? s.k.used : s.q.used)) return {0, 0};
  return {attention_reach(&p, &s, by_key, last).first, attention_reach(&p, &s, by_key, first).end};
}

// Where a tile's step list is. It has the tile's count of steps there.
TIDE_INLINE int step_list_of(const attention_params &p, unsigned tile, unsigned head) {
  return (tile * p.step_lists.heads + (p.step_lists.heads > 1 ? head : 0)) * (p.step_lists.room + 1);
}

struct Step {
  int first;
  bool hides;
};

// Step `index` of a step list. Past its end it is junk, but safe to read.
TIDE_INLINE int step_list_entry(const attention_params &p, int list, int index, int columns) {
  int listed = min(index, p.step_lists.room - 1);
  return __ldg(p.step_lists.data + list + 1 + listed) + (index - listed) * columns;
}

TIDE_INLINE Step step_of(int entry) { return {entry & ~1, bool(entry & 1)}; }

template <class Element>
TIDE_INLINE Element *row_at(const attention_rows &x, const attention_sequence &s, int row, int head) {
  return static_cast<Element *>(x.data) + attention_row_offset(&x, s.batch, row, head);
}
