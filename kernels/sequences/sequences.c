// The host's side of sequences: the checks of their dtypes and shapes, and the layouts that their kernels take.
#include "kernels/sequences/sequences.h"

#include "kernels/elementwise/copy.h"

enum { MAX_PACKED_SEQUENCES = 1 << 29 }; // so that sums of their numbers fit an int

const int32_t *tide_counts(const tide_tensor *x, const char *name, int64_t count) {
  tide_check_array(x, name, TIDE_I32, 1, &count);
  return x ? (const int32_t *)tide_contiguous(x).data : NULL;
}

tide_sequences tide_named_sequences(int64_t batch, int64_t rows, const tide_tensor *offsets, const char *offsets_name,
                                    const tide_tensor *lengths, const char *lengths_name) {
  if (offsets && (offsets->rank != 1 || offsets->shape[0] < 1 || offsets->shape[0] > MAX_PACKED_SEQUENCES))
    tide_fail("%s must be [sequences+1], got %s", offsets_name, TIDE_SHAPE_TEXT(offsets));
  int64_t count = offsets ? offsets->shape[0] - 1 : batch;
  if ((offsets || lengths) && tide_max(count, rows) > INT32_MAX)
    tide_fail("with offsets or lengths, the batch and the rows must be below 2^31");
  tide_sequences all = {tide_counts(offsets, offsets_name, count + 1), tide_counts(lengths, lengths_name, count), count,
                        (int)tide_min(rows, INT32_MAX)};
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

tide_integers tide_window_of(tide_integers given) {
  tide_integers window = given.count < 0 ? (tide_integers){2, {-1, -1}} : given;
  if (window.count != 2 || window.at[0] < -1 || window.at[1] < -1)
    tide_fail("window must be {left, right}, each a count of keys or -1, got %s",
              tide_sizes_text(window.count, window.at).chars);
  return window;
}

void tide_zero_padding(const tide_sequences *all, const tide_tensor *x) {
  if ((!all->offsets && !all->lengths) || tide_count(x) == 0) return;
  if (x->device == TIDE_CPU) {
    if (all->offsets && all->count == 0) tide_sequence_at(all, 0); // no walk would check this lone offset
    tide_fill(x, 0);
    return;
  }
  int64_t rows = x->shape[0] * x->shape[1], bytes = tide_count(x) / rows * tide_dtype_size(x->dtype);
  bool in_vectors = bytes % TIDE_VECTOR_BYTES == 0;
  tide_padding_params p = {*all, x->data, rows, in_vectors ? bytes / TIDE_VECTOR_BYTES : bytes};
  tide_kernel kernel = {"kernels/sequences/padding.cu",
                        "zero_padding",
                        {TIDE_TEXT("UNIT", in_vectors ? "uint4" : "u8"), TIDE_INT("THREADS", TIDE_THREADS)},
                        .blocks = tide_ceil_div(rows * TIDE_WARP, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, &p);
}

tide_heads tide_heads_of(const tide_tensor *x) {
  return (tide_heads){x->data, {x->stride[0], x->stride[1], x->stride[2], x->stride[3]}};
}

tide_tensor tide_with_axis(const tide_tensor *x, int axis) {
  tide_tensor view = *x;
  for (int i = view.rank++; i > axis; i--) view.shape[i] = x->shape[i - 1], view.stride[i] = x->stride[i - 1];
  view.shape[axis] = 1, view.stride[axis] = 0;
  return view;
}

tide_tensor tide_with_batch(const tide_tensor *x) { return x->rank == 3 ? tide_with_axis(x, 0) : *x; }

tide_tensor tide_in_vectors(const tide_tensor *x, int64_t width) {
  if (tide_moves_in_vectors(x, width)) return *x;
  if (x->shape[3] % width == 0) return tide_clone(x, x->dtype);
  int64_t columns = tide_ceil_div(x->shape[3], width) * width;
  tide_tensor padded = tide_zeros(x->device, x->dtype, TIDE_SHAPE(x->shape[0], x->shape[1], x->shape[2], columns));
  tide_tensor used = tide_narrow(&padded, 3, 0, x->shape[3]);
  tide_copy(&used, x);
  return padded;
}
