// The softmax of Hopper's forward kernel, which in most steps does not look for the largest score. It makes the weights
// against the maximum that it has, and only if their sum shows that one was far above it, moves that and tries again.
#pragma once
#include "kernels/attention/softmax.cuh"

struct OptimisticSoftmax : Softmax {
  static constexpr float LARGEST_SUM = 1024; // of a lane's weights in one step
  float offset[2];                           // of the exponents
  int wary;                                  // the next step should move the maximum without trying first

  // Moves the maximum up to these scores, and gives the factors by which earlier sums must be scaled.
  template <int BLOCKS> TIDE_INLINE void move(float (&scores)[BLOCKS][4], float to_log2, float (&rescale)[2]) {
    bool unsettled = false; // a row has seen nothing yet, or its maximum is climbing
    UNROLL for (int r = 0; r < 2; r++) {
      float before = row_max[r];
      move_row(r, largest_in_row(scores, r), to_log2, rescale[r]);
      offset[r] = base(r) * to_log2;
      unsettled |= before == -INFINITY ? row_max[r] == -INFINITY : rescale[r] < 16 / LARGEST_SUM;
    }
    bool huge = __any_sync(ALL_LANES, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > HUGE_EXPONENT);
    wary = __any_sync(ALL_LANES, unsettled) || huge;
    if (!huge) return;
    UNROLL for (int i = 0; i < 4 * BLOCKS; i++) scores[i / 4][i % 4] -= base(i % 4 / 2);
    offset[0] = offset[1] = 0;
  }

  // Gives the weights of a square of 16 x 16 scores, and adds them to `added`.
  TIDE_INLINE void weigh(float (&weights)[8], const float (*scores)[4], float to_log2, float (&added)[2]) const {
    UNROLL for (int i = 0; i < 8; i++) added[i % 4 / 2] += weights[i] =
        fast_exp2(fmaf(scores[i / 4][i % 4], to_log2, -offset[i % 4 / 2]));
  }

  TIDE_INLINE static bool overshot(const float (&added)[2]) {
    return __any_sync(ALL_LANES, fmaxf(added[0], added[1]) > LARGEST_SUM);
  }
};
