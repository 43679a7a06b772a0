#pragma once
#include "kernels/common/device.cuh"

// Rotary's turn of one pair of columns. Whole turns are dropped in f64, so a late position loses no accuracy.
template <class Real> struct Turn {
  Real sine, cosine;

  TIDE_INLINE Turn(i64 position, double frequency) {
    constexpr double TURNS_PER_RADIAN = 0.15915494309189533577;
    double angle = double(position) * (frequency * TURNS_PER_RADIAN);
    sincospi(2 * Real(angle - rint(angle)), &sine, &cosine);
  }
  TIDE_INLINE Real of(Real own, Real other, bool is_first) const {
    return own * cosine + other * (is_first ? -sine : sine);
  }
};
