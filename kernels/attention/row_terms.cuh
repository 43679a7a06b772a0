#pragma once

// What backward needs of one query. Its weight for a key is 2^((score - row_max) * to_log2) over the row's sum, and the
// score's gradient is that weight times (the weight's gradient - mean).
struct alignas(16) RowTerms {
  float row_max;
  union {
    float log2_sum; // half precision takes the sum into the exponent
    float over_sum; // f32 does not, as a larger exponent has a larger rounding error
  };
  float mean, lse_grad;
};
