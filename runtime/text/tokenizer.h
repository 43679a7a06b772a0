// A byte-level BPE tokenizer. vocabulary.c builds its tables and encode.c uses them. Failures go through tide_fail.
//
// A vocabulary spells each byte as one printable character. Added tokens are plain text.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "runtime/tide.h"

enum { TIDE_MAX_IDS = 1 << 24, TIDE_MAX_SPLITS = 8, TIDE_MAX_ADDED_BYTES = 1024 };

// An open-addressed hash table keyed by two numbers. An entry whose value is 0 is free.
typedef struct {
  int32_t left, right, value, id;
} tide_pair;
typedef struct {
  tide_pair *at;
  size_t mask, count;
} tide_pairs;

static inline tide_pair *tide_find_pair(const tide_pairs *pairs, int32_t left, int32_t right) {
  for (size_t i = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15U >> 32;; i++) {
    tide_pair *pair = &pairs->at[i & pairs->mask];
    if (!pair->value || (pair->left == left && pair->right == right)) return pair;
  }
}

typedef struct {
  const char *text; // NULL if no token has this id
  bool spelled;     // it is in the vocabulary, and not only added
  bool special, normalized, single_word, lstrip, rstrip;
} tide_token;

typedef struct {
  tide_token *tokens;    // by id; they own their text
  tide_pairs vocabulary; // a spelled token's hash, and how many before it had that hash, give its id
  int32_t size, capacity;
  int32_t byte_ids[256]; // -1 for a byte with no token
  tide_pairs merges;     // two ids give their rank from 1, and the merged id
  // Two tries of added tokens: a node and a byte give the next node, and the id that ends there or -1. The roots are 0
  // for tokens that are not `normalized`, which are looked for first, and 1 for the others.
  tide_pairs trie;
  bool starts_added[256];
  size_t longest_added; // in bytes
  pcre2_code *splits[TIDE_MAX_SPLITS], *word_character;
  int split_count;
  int prefix_space_at; // the split before which each piece gets a leading space, or -1
  bool ignore_merges;
  pcre2_match_data *match;
  pcre2_match_context *limits;
} tide_tokenizer;

// Call these in this order. The tokenizer starts as zeros, and must be freed whether or not they fail.
void tide_add_to_vocabulary(tide_tokenizer *t, int64_t id, const char *spelled);
void tide_finish_vocabulary(tide_tokenizer *t);
void tide_add_merge(tide_tokenizer *t, const char *left, size_t left_length, const char *right);
void tide_add_token(tide_tokenizer *t, int64_t id, tide_token token);
void tide_add_split(tide_tokenizer *t, const char *pattern);
void tide_free_tokenizer(tide_tokenizer *t);

void tide_spell(const char *bytes, size_t length, char *spelled);    // writes at most 2 * length + 1 bytes
size_t tide_token_bytes(const tide_token *token, char *bytes);       // writes at most strlen(token->text)
int32_t tide_token_id(const tide_tokenizer *t, const char *spelled); // or -1

// How far the encoding of a text has come. It starts as zeros.
typedef struct {
  int64_t bytes;
  bool prefixed; // the piece that was cut there has had its prefix space
} tide_text_position;

// Gives i32 ids on the CPU, for the text from `position` on. Unless `special`, a special token is encoded as other text
// is. If `more` follows, it gives only ids that nothing can change, and moves the position past their bytes; no pattern
// may then look behind it.
tide_tensor tide_encode(const tide_tokenizer *t, const char *text, size_t length, bool special, bool more,
                        tide_text_position *position);
