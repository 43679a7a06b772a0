// Checks of arguments that many ops share.
#include "kernels/common/host.h"

void tide_check_floating(const tide_tensor *x, const char *name) {
  if (!tide_is_floating(x->dtype))
    tide_fail("%s must be floating point, got %s; convert it with :to(\"f32\")", name, tide_dtype_names[x->dtype]);
  if (!tide_is_half(x->dtype) && x->dtype != TIDE_F32 && x->dtype != TIDE_F64)
    tide_fail("%s is %s, for which there is no kernel; convert it with :to(\"f32\")", name, tide_dtype_names[x->dtype]);
}

void tide_check_ids(const tide_tensor *x, const char *name) {
  if (tide_traits[x->dtype].kind != TIDE_INTEGRAL)
    tide_fail("%s must be i64, i32 or u8, got %s; convert it with :to(\"i64\")", name, tide_dtype_names[x->dtype]);
}

void tide_check_dtype(const tide_tensor *x, const char *name, tide_dtype dtype) {
  if (x->dtype != dtype) tide_fail("%s must be %s, got %s", name, tide_dtype_names[dtype], tide_dtype_names[x->dtype]);
}

void tide_check_same_dtype(const tide_tensor *a, const char *a_name, const tide_tensor *b, const char *b_name) {
  if (a->dtype != b->dtype)
    tide_fail("%s is %s, but %s is %s; convert one with :to(dtype)", a_name, tide_dtype_names[a->dtype], b_name,
              tide_dtype_names[b->dtype]);
}

void tide_check_sizes(const tide_tensor *x, const char *name, int rank, const int64_t *shape) {
  if (!tide_has_shape(x, rank, shape))
    tide_fail("%s must have shape %s, got %s", name, tide_sizes_text(rank, shape).chars, TIDE_SHAPE_TEXT(x));
}

void tide_check_dense(const tide_tensor *x, const char *name) {
  if (!tide_is_contiguous(x)) tide_fail("%s must be contiguous, but is a strided view", name);
}

void tide_check_array(const tide_tensor *x, const char *name, tide_dtype dtype, int rank, const int64_t *shape) {
  if (!x) return;
  tide_check_dtype(x, name, dtype);
  tide_check_sizes(x, name, rank, shape);
}

void tide_check_buffer(const tide_tensor *x, const char *name, tide_dtype dtype, int rank, const int64_t *shape) {
  tide_check_array(x, name, dtype, rank, shape);
  tide_check_dense(x, name);
}

void tide_check_gradient_sums(const tide_tensor *sums, const char *name, int rank, const int64_t *shape) {
  if (!sums) return;
  tide_check_floating(sums, name);
  tide_check_sizes(sums, name, rank, shape);
  tide_check_dense(sums, name);
}

const tide_key *tide_key_of(const tide_tensor *key) {
  if (!key) tide_fail("key is missing; get one from a generator's :key(device)");
  tide_check_buffer(key, "key", TIDE_I64, TIDE_SHAPE(2));
  return (const tide_key *)key->data;
}

tide_dropout tide_dropout_of(double probability, const tide_tensor *key) {
  if (!(probability >= 0 && probability <= 1)) tide_fail("dropout must be from 0 to 1, got %g", probability);
  if (probability == 0) return (tide_dropout){.scale = 1};
  return (tide_dropout){tide_key_of(key), (uint32_t)tide_min(lround(probability * 65536), 65535),
                        probability < 1 ? 1 / (1 - probability) : 0};
}
