#include "runtime/storage.h"

#include <stdlib.h>

void *tide_checked(void *allocation) {
  if (!allocation) tide_fail("out of memory on cpu");
  return allocation;
}

tide_storage *tide_storage_borrow(char *data, size_t bytes) {
  tide_storage *storage = tide_checked(malloc(sizeof *storage));
  *storage = (tide_storage){.data = data, .bytes = bytes, .references = 1};
  tide_scope_own(storage);
  return storage;
}

tide_storage *tide_storage_new(tide_device device, size_t bytes) {
  tide_storage *storage = tide_storage_borrow(NULL, bytes);
  storage->block = tide_block_take(device, bytes, &storage->data);
  return storage;
}

void *tide_scratch(size_t bytes) { return tide_storage_new(TIDE_CPU, bytes)->data; }

void tide_retain(tide_storage *storage) { storage->references++; }

void tide_release(tide_storage *storage) {
  if (--storage->references > 0) return;
  if (storage->block) tide_block_give_back(storage->block);
  if (storage->give_back) storage->give_back(storage->lender);
  free(storage);
}
