// The user's `score` and `visible`, whose bodies lua/tide/trace/attention_code.lua writes.
#pragma once
#include "kernels/attention/params.h"
#include "kernels/elementwise/math.cuh"

struct Place {
  int batch, head, query, key;
  int origin = key - query, offset = 0, ahead = origin + offset; // a lane's scores share the origin

  // slope * ahead, which takes one instruction where the offset is a constant.
  TIDE_INLINE float ramp(float slope) const { return fmaf(slope, offset, slope * origin); }
};

// An index that is known to be in range.
struct Inside {
  unsigned index;
};

// Values that `score` reads by batch and head alone. A kernel may load them once for a tile, and reuse them.
struct Hoisted {
  static constexpr int SLOTS = 2;
  enum { UNUSED, SAVING, REUSING } mode;
  float values[SLOTS];

  TIDE_INLINE float operator()(int slot, float read) {
    if (slot < SLOTS && mode == SAVING) values[slot] = read;
    return slot < SLOTS && mode == REUSING ? values[slot] : read;
  }
};

// Reads captured tensors. An index out of range reads the last element, and is noted: the kernels also call the
// functions for padding and for hidden scores, so only the caller can tell whether that is a fault.
struct Reader {
  const attention_functions &functions;
  Hoisted hoisted = {};
  bool out_of_range = false;
  i64 index = 0, size = 0;

  TIDE_INLINE unsigned inside(Inside given, unsigned) { return given.index; }

  template <class Index> TIDE_INLINE unsigned inside(Index given, unsigned count) {
    Choose<sizeof given == 8, uint64_t, unsigned> wide = given;
    index = wide >= count ? given : index, size = wide >= count ? count : size, out_of_range |= wide >= count;
    return min(wide, decltype(wide)(count - 1));
  }

  template <class Item, class To, class... Index> TIDE_INLINE To read(int tensor, Index... indices) {
    const attention_capture &x = functions.captures[tensor];
    unsigned offset = 0, axis = 0;
    ((offset = offset * x.sizes[axis] + inside(indices, x.sizes[axis]), axis++), ...);
    return load_one<Item, To>(x.data, offset);
  }

  TIDE_INLINE void report() const {
    if (out_of_range) tide_report(functions.bad_index, index, size);
  }
};

struct Changed {
  float score, slope;
};

#pragma nv_diag_suppress declared_but_not_referenced // query and key, where only their distance is used
TIDE_INLINE Changed change_score(Reader &reader, float score, Place at) { SCORE_CODE; }

TIDE_INLINE bool is_visible(Reader &reader, Place at) { VISIBLE_CODE; }

TIDE_INLINE bool is_visible(const attention_functions &functions, Place at) {
  Reader unchecked = {functions}; // step_lists.cu has reported the faults
  return is_visible(unchecked, at);
}
