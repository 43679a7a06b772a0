#pragma once

// What backward needs of one query. Its weight for a key is 2^((score - most) * to_log2 - log2_sum), and the score's
// gradient is that weight times (the weight's gradient - mean).
struct alignas(16) RowTerms {
  float most, log2_sum, mean, unused;
};
