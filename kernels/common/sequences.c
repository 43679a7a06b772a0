// What the host can check of sequences: dtypes and shapes.
#include "kernels/common/sequences.h"

#include "kernels/common/host.h"

enum { MAX_PACKED_SEQUENCES = 1 << 29 }; // so that sums of their numbers fit an int

const int32_t *tide_counts(const tide_tensor *x, const char *name, int64_t count) {
  if (!x) return NULL;
  tide_check_dtype(x, name, TIDE_I32);
  tide_check_sizes(x, name, 1, &count);
  return (const int32_t *)tide_contiguous(x).data;
}

tide_sequences tide_named_sequences(int64_t batch, int64_t rows, const tide_tensor *offsets, const char *offsets_name,
                                    const tide_tensor *lengths, const char *lengths_name) {
  if (offsets && (offsets->rank != 1 || offsets->shape[0] < 1 || offsets->shape[0] > MAX_PACKED_SEQUENCES))
    tide_fail("%s must be [sequences+1], got %s", offsets_name, TIDE_SHAPE_TEXT(offsets));
  int64_t count = offsets ? offsets->shape[0] - 1 : batch;
  if (count > INT32_MAX) tide_fail("the batch must be below 2^31, got %" PRId64, count);
  if ((offsets || lengths) && rows > INT32_MAX)
    tide_fail("with offsets or lengths, the rows must be below 2^31, got %" PRId64, rows);
  tide_sequences all = {tide_counts(offsets, offsets_name, count + 1), tide_counts(lengths, lengths_name, count),
                        (int)count, (int)tide_min(rows, INT32_MAX)};
  if (offsets)
    all.bad_offsets = tide_fault_site_for(
        offsets->device, "offsets holds %lld, but must start at 0, never fall, and stay within the %lld rows");
  if (lengths)
    all.bad_lengths = tide_fault_site_for(lengths->device, "lengths holds %lld, out of range for a chunk of %lld rows");
  return all;
}

tide_sequences tide_sequences_of(int64_t batch, int64_t rows, const tide_tensor *offsets, const tide_tensor *lengths) {
  return tide_named_sequences(batch, rows, offsets, "offsets", lengths, "lengths");
}
