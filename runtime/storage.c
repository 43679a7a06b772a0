#include "runtime/storage.h"

#include <stdlib.h>

static void leave_scope(tide_cleanup *first_field) { tide_release((tide_storage *)first_field); }

tide_storage *tide_storage_borrow(char *data, size_t bytes) {
  tide_storage *storage = tide_checked(malloc(sizeof *storage));
  *storage = (tide_storage){{leave_scope}, .data = data, .bytes = bytes, .references = 1};
  tide_defer(&storage->in_scope);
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
