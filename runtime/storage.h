// Reference-counted memory, and the pools that it comes from.
#ifndef TIDE_STORAGE_H
#define TIDE_STORAGE_H

#include "runtime/tide.h"

typedef struct tide_pool tide_pool;
typedef struct tide_block tide_block;

struct tide_storage {
  char *data;
  size_t bytes;
  int64_t references;
  int64_t version;                 // counts writes in place
  tide_block *block;               // NULL for borrowed memory
  void (*give_back)(void *lender); // for borrowed memory; must not fail or call CUDA
  void *lender;
  tide_storage *next_in_scope;
  int64_t holder, held_at; // the last graph to hold it, and where in that graph's list
};

// The innermost tide_protect takes over one reference.
void tide_scope_own(tide_storage *storage);
const char *tide_scope_name(void);
void tide_blame(const char *name);    // the next failure in this scope starts with this name instead
_Noreturn void tide_fail_again(void); // passes on the failure that an inner tide_protect has just returned

// Storage over memory that no pool owns. It starts with nobody to give that back to.
tide_storage *tide_storage_borrow(char *data, size_t bytes);
void tide_settle_loans(void); // finishes what DLPack's deleters and finalisers have put off; never fails

tide_storage *tide_storage_new(tide_device device, size_t bytes);
void *tide_scratch(size_t bytes);     // host memory that lasts until the op ends
void *tide_checked(void *allocation); // fails on NULL

tide_block *tide_block_take(tide_device device, size_t bytes, char **data);
void tide_block_give_back(tide_block *block);
const tide_pool *tide_block_pool(const tide_block *block);  // NULL for no block
void tide_count_borrowed(tide_device device, size_t bytes); // which may set off a collection

// GPU memory comes from a new, private pool until it is closed. Its memory stays reserved until it is retired.
tide_pool *tide_pool_open(void);
void tide_pool_close(void);
void tide_pool_retire(tide_pool *pool);

#endif
