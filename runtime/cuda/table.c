#include "runtime/cuda/table.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "runtime/gpu.h"
#include "runtime/storage.h"

struct tide_table_entry {
  struct tide_table_entry *next;
  size_t key_bytes;
  _Alignas(max_align_t) char record_then_key[];
};

void *tide_table_record(tide_table *table, const void *key, size_t key_bytes, size_t record_bytes) {
  struct tide_table_entry **bucket = &table->buckets[XXH3_64bits(key, key_bytes) % TIDE_TABLE_BUCKETS], *entry = NULL;
  for (entry = *bucket; entry; entry = entry->next)
    if (entry->key_bytes == key_bytes && memcmp(entry->record_then_key + record_bytes, key, key_bytes) == 0)
      return entry->record_then_key;
  entry = tide_checked(calloc(1, sizeof *entry + record_bytes + key_bytes));
  entry->next = *bucket;
  entry->key_bytes = key_bytes;
  memcpy(entry->record_then_key + record_bytes, key, key_bytes);
  *bucket = entry;
  return entry->record_then_key;
}

const char *tide_intern(const char *text) {
  static tide_table texts;
  return tide_table_record(&texts, text, strlen(text) + 1, 0); // the key follows the empty record
}
