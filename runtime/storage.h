// Reference-counted memory, and the pools that it comes from.
#pragma once
#include "runtime/error.h"

typedef struct tide_block tide_block;

struct tide_storage {
  tide_cleanup in_scope; // drops the reference of the scope that made it
  char *data;
  size_t bytes;
  int64_t references;
  int64_t version;                 // counts writes in place
  tide_block *block;               // NULL for borrowed memory
  void (*give_back)(void *lender); // for borrowed memory; must not fail or call CUDA
  void *lender;
  int64_t traced;        // while a trace has it: which of its op's allocations it is, from 1
  bool planned;          // it is part of a plan's memory
  int64_t holder, holds; // the last graph to hold it, and how many of its ops write it
};

// Storage over memory that no pool owns. It starts with nobody to give that back to.
tide_storage *tide_storage_borrow(char *data, size_t bytes);

tide_storage *tide_storage_new(tide_device device, size_t bytes);
void *tide_scratch(size_t bytes); // host memory that lasts until the op ends

tide_block *tide_block_take(tide_device device, size_t bytes, char **data);
void tide_block_give_back(tide_block *block);
void tide_count_borrowed(tide_device device, size_t bytes); // which may set off a collection
