// What the launches of the scan share. They take operands that are aligned, and no more columns of q and k than fit.
#pragma once
#include "kernels/linear_attention/linear_attention.h"

enum { STRIP = 16 };

// The state that a block holds: its rows, and its warps, which have a strip of columns each.
static inline int64_t linear_tile_rows(int64_t size) { return tide_max(tide_power_of_two_above(size), 64); }
static inline int64_t linear_warps(int64_t value_size) { return tide_ceil_div(value_size, STRIP) > 4 ? 8 : 4; }
static inline bool linear_is_weighted(const linear_scan *scan) { return scan->decay.storage || scan->write_scale != 1; }

bool linear_suits_hopper(const linear_scan *scan);
void linear_scan_hopper(const linear_scan *scan, const linear_scan_params *p);
