// What the delta rule's kernels for sm_90a share. hopper_params.h has the formulas. SIZE is the number of key
// channels, padded to 64 or 128.
#pragma once
#include "kernels/common/wgmma.cuh"
#include "kernels/delta_rule/hopper_params.h"
#include "kernels/delta_rule/params.h"

constexpr int CHUNK = HOPPER_CHUNK, SLICE = HOPPER_SLICE, GROUP_WARPS = WARPGROUP / WARP;

using Keys = Panels<CHUNK, SIZE>;
using Square = Panels<CHUNK, CHUNK>; // tokens by tokens, or by a slice of the values
using State = Panels<SLICE, SIZE>;
using Sums = float[CHUNK / 8][4];
static_assert(sizeof(Square) == HOPPER_MATRIX_BYTES);

TIDE_INLINE int lane_id() { return threadIdx.x % WARP; }
TIDE_INLINE float unit_scale(float squares) { return UNIT ? rsqrtf(squares + float(DELTA_UNIT_EPS)) : 1; }

// A row of zeros has a scale of 1000, which could take what it multiplies out of f16's range to no purpose.
TIDE_INLINE float scale_if_any(float squares) { return UNIT && squares == 0 ? 0 : unit_scale(squares); }

// Equal keys with equal betas give an inverse whose rows repeat, and so do their roundings, which then add up. So each
// token's row, and with it its error, is stretched by a number of its own, and its beta is shrunk to match.
TIDE_INLINE float stretch_of(int token) { return 1 + token * (0.5F / CHUNK); }

// The numbers of a lane's two columns in one block of sums.
TIDE_INLINE float2 of_columns(const float (&each)[CHUNK], int block) {
  return *reinterpret_cast<const float2 *>(each + 8 * block + lane_column());
}

TIDE_INLINE Source source_of(hopper_chunk chunk, int all_rows, int head) {
  return source_in(all_rows, chunk.start, chunk.rows, 0, head, chunk.batch);
}

TIDE_INLINE i64 offset_of(const tide_heads &x, hopper_chunk chunk, int row, int head) {
  return chunk.batch * x.stride[0] + (chunk.start + row) * x.stride[1] + head * x.stride[2];
}

// Square i of a warp's 16 rows of a tile, in the order of a fragment.
template <int COLUMNS>
TIDE_INLINE void load_rows(uint32_t (&to)[4], const Panels<CHUNK, COLUMNS> &tile, int panel, int i) {
  int lane = lane_id();
  uint32_t row = shared_address(tile.bytes[panel][strip_in_group() + lane % 16]) + ((lane / 16 ^ lane % 8) << 4);
  load_matrices<false>(to, row ^ i << 5);
}

// Starts sums (+)= a b, or with BY_ROWS a b^T, for 64 columns of sums.
template <bool BY_ROWS, int INNER, int COLUMNS>
TIDE_INLINE void multiply_fragments(Sums &sums, const Fragments<INNER> &a, const Panels<CHUNK, COLUMNS> &b, bool adds,
                                    int panel = 0) {
  uint32_t right = describe(b) + panel * (sizeof(Square) / 16);
  UNROLL for (int depth = 0; depth < INNER; depth += 16) {
    const uint32_t *x = a.at[depth / 16];
    wgmma<CHUNK, BY_ROWS ? Operands::REGISTERS_BY_ROWS : Operands::REGISTERS_BY_COLUMNS>(
        sums, BY_ROWS ? moved_to<CHUNK>(right, 0, depth) : moved_to<CHUNK>(right, depth, 0), adds || depth > 0, x[0],
        x[1], x[2], x[3]);
  }
}
