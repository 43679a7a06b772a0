// The geometry of tensors. Nothing here touches their elements. Axes count from 0.
#pragma once
#include "runtime/dtype.h"

typedef struct {
  char chars[TIDE_MAX_RANK * 21 + 3];
} tide_text;
tide_text tide_sizes_text(int rank, const int64_t *shape); // "[2,3]"
#define TIDE_SHAPE_TEXT(tensor) tide_sizes_text((tensor)->rank, (tensor)->shape).chars

void tide_check_shape(int rank, const int64_t *shape); // fails on a negative size, or too many elements
tide_tensor tide_empty_like(const tide_tensor *x, tide_dtype dtype);

int64_t tide_count(const tide_tensor *x);
int64_t tide_span(const tide_tensor *x); // elements from its first to its last, gaps included
bool tide_is_contiguous(const tide_tensor *x);
bool tide_has_shape(const tide_tensor *x, int rank, const int64_t *shape);
bool tide_repeats_elements(const tide_tensor *x); // as an expanded view does
bool tide_may_overlap(const tide_tensor *a, const tide_tensor *b);
// Whether the last axis is dense and every run along it starts on a multiple of `bytes`.
bool tide_rows_aligned(const tide_tensor *x, int64_t bytes);

static inline char *tide_element(const tide_tensor *x, int64_t offset) {
  return x->data + offset * tide_dtype_size(x->dtype);
}

// Turns a user's position among `count`, from 1 or negative from the end, into an index from 0.
int64_t tide_position(const char *argument, int64_t position, int64_t count);
int tide_axis(const tide_tensor *x, const char *argument, int64_t dim);

tide_tensor tide_narrow(const tide_tensor *x, int axis, int64_t first, int64_t count);
tide_tensor tide_select(const tide_tensor *x, int axis, int64_t index);
tide_tensor tide_transpose(const tide_tensor *x, int a, int b);
bool tide_try_view(const tide_tensor *x, int rank, const int64_t *shape, tide_tensor *view);
bool tide_try_expand(const tide_tensor *x, int rank, const int64_t *shape, tide_tensor *view);
// Widens `shape` to cover x too, by NumPy's rules. False if they do not broadcast.
bool tide_broadcast(tide_integers *shape, int rank, const int64_t *sizes);
