#include "kernels/sequences/pages.h"

#include "kernels/elementwise/copy.h"

enum { MAX_TOKENS = 1 << 29 };

tide_pages tide_pages_of(const tide_tensor *table, const tide_tensor *k, const tide_tensor *v) {
  if (k->rank != 4 || tide_count(k) == 0 || tide_max(k->shape[0], k->shape[1]) > MAX_TOKENS)
    tide_fail("cache.k must be [pages,size,Hkv,D] and not empty, got %s", TIDE_SHAPE_TEXT(k));
  if (k->shape[1] & (k->shape[1] - 1)) tide_fail("a page's size must be a power of two, got %s", TIDE_SHAPE_TEXT(k));
  tide_check_floating(k, "cache.k");
  tide_check_same_dtype(k, "cache.k", v, "cache.v");
  tide_check_sizes(v, "cache.v", 4, k->shape);
  tide_check_dtype(table, "pages", TIDE_I32);
  if (table->rank != 2 || tide_count(table) == 0 || table->shape[0] > MAX_TOKENS ||
      table->shape[1] > MAX_TOKENS / k->shape[1])
    tide_fail("pages must be [sequences,width], for 1 to 2^29 tokens each, got %s", TIDE_SHAPE_TEXT(table));
  tide_tensor rows = tide_rows(table);
  return (tide_pages){(const int32_t *)rows.data, rows.stride[0], (int)rows.shape[1], (int)k->shape[1],
                      (int)k->shape[0]};
}

int64_t tide_pairs_of(const tide_tensor *frequencies, const tide_tensor *k, const double **data) {
  if (!frequencies) return 0;
  int64_t pairs = tide_count(frequencies);
  tide_check_array(frequencies, "frequencies", TIDE_F64, 1, &pairs);
  if (2 * pairs > k->shape[3]) tide_fail("frequencies must be at most half as many as a head's columns");
  *data = (const double *)tide_contiguous(frequencies).data;
  return pairs;
}
