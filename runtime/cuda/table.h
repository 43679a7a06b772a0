// A hash table from bytes to records that last as long as the process.
#pragma once
#include <stddef.h>

enum { TIDE_TABLE_BUCKETS = 4096 };

typedef struct {
  struct tide_table_entry *buckets[TIDE_TABLE_BUCKETS];
} tide_table;

// The record for this key, zeroed when it is new.
void *tide_table_record(tide_table *table, const void *key, size_t key_bytes, size_t record_bytes);
