// Where sequences lie in a pool of pages, [pages,size,H,D]: token t of sequence i is row t % size of the page
// table[i][t / size].
#pragma once
#include "kernels/sequences/sequences.h"

typedef struct {
  const int32_t *table; // [sequences,width] with dense rows, or NULL
  int64_t stride;
  int width, size, count;
} tide_pages;

// `size` is the pages' own, which a kernel knows as a constant. Only tide's engine writes tables, and this is in hot
// loops, so a page that is out of range is not reported, but taken for the last.
TIDE_INLINE unsigned tide_page_of(const tide_pages *pages, int sequence, unsigned token, unsigned size) {
  const int32_t *entry = pages->table + sequence * pages->stride + token / size;
#ifdef __CUDACC__
  return min(unsigned(__ldg(entry)), unsigned(pages->count - 1)); // which lets the compiler start these loads together
#else
  return (unsigned)tide_min((unsigned)*entry, pages->count - 1);
#endif
}

#ifndef __CUDACC__
tide_pages tide_pages_of(const tide_tensor *table, const tide_tensor *k, const tide_tensor *v); // checks all three
// Checks the frequencies that turn keys on their way to the pool k, if there are any. Gives their count and their data.
int64_t tide_pairs_of(const tide_tensor *frequencies, const tide_tensor *k, const double **data);
#endif
