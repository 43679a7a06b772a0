// A BPE tokenizer. vocabulary.c builds its tables and encode.c uses them. Failures go through tide_fail.
//
// A byte-level vocabulary spells each byte as one printable character. Any other is of characters, which stand for
// themselves; its strings hold U+0000 as the bytes C0 80. Added tokens are plain text.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "runtime/tide.h"

enum { TIDE_MAX_IDS = 1 << 24, TIDE_MAX_STEPS = 24, TIDE_MAX_ADDED_BYTES = 1024, TIDE_MAX_STEP_BYTES = 64 };
enum { TIDE_ALONE = 0x110000 }; // no character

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
  char *decoded;    // an added token as the normalizer leaves it, which is how Hugging Face decodes it; or NULL
  bool spelled;     // it is in the vocabulary, and not only added
  bool special, normalized, single_word, lstrip, rstrip;
} tide_token;

// The first step cuts out the added tokens that are not `normalized`. The normalizers follow, then a step that cuts out
// the others, and then the pre-tokenizers.
typedef enum { TIDE_CUT_OUT_ADDED, TIDE_SPLIT, TIDE_NORMALIZE, TIDE_REPLACE, TIDE_PREPEND } tide_step_kind;

typedef struct {
  tide_step_kind kind;
  pcre2_code *pattern;
  bool drops_gaps;                                                 // a split keeps only its matches
  bool composes, compatible;                                       // which normal form
  char from[TIDE_MAX_STEP_BYTES + 1], to[TIDE_MAX_STEP_BYTES + 1]; // the second is also the prefix
  bool unless_present, only_first;                                 // which pieces get the prefix
} tide_step;

typedef struct {
  tide_token *tokens;    // by id; they own their text
  tide_pairs vocabulary; // a spelled token's hash, and how many before it had that hash, give its id
  int32_t size, capacity;
  bool byte_level, byte_fallback, fuses_unknown, ignore_merges;
  int32_t byte_ids[256], unknown_id; // -1 where there is no token
  tide_pairs characters;             // one and TIDE_ALONE give its id; two are there if a merge can join them
  tide_pairs merges;                 // two ids give their rank from 1, and the merged id
  // Two tries of added tokens: a node and a byte give the next node, and the id that ends there or -1. The roots are 0
  // for tokens that are not `normalized`, which are looked for first, and 1 for the others.
  tide_pairs trie;
  bool starts_added[256], has_added[2];
  size_t longest_added; // in bytes
  tide_step steps[TIDE_MAX_STEPS];
  int step_count;
  pcre2_code *word_character;
  pcre2_match_data *match;
  pcre2_match_context *limits;
} tide_tokenizer;

// Call these in this order. The tokenizer starts as zeros but for its flags, and must be freed whether or not they
// fail.
void tide_add_to_vocabulary(tide_tokenizer *t, int64_t id, const char *spelled);
void tide_finish_vocabulary(tide_tokenizer *t, const char *unknown); // which may be NULL
void tide_add_merge(tide_tokenizer *t, const char *left, size_t left_length, const char *right);
void tide_add_step(tide_tokenizer *t, tide_step step, const char *from, const char *to); // a split's pattern is `from`
void tide_add_token(tide_tokenizer *t, int64_t id, tide_token token);
void tide_free_tokenizer(tide_tokenizer *t);

// Writes at most 2 * length + 1 bytes.
void tide_spell(const tide_tokenizer *t, const char *bytes, size_t length, char *spelled);
size_t tide_token_bytes(const tide_tokenizer *t, int32_t id, char *bytes); // writes at most its text's length
int32_t tide_token_id(const tide_tokenizer *t, const char *spelled);       // or -1

// A text, as given or as a step has rewritten it. Its memory is scratch.
typedef struct tide_passage {
  char *bytes;
  size_t length, room, limit;
  const struct tide_passage *source;
  uint32_t *origins; // for each byte, and for the end, where what it was made from starts in the source
  char *classes;     // what patterns see in place of the bytes, once it has them
  size_t classes_room;
  bool has_classes;
} tide_passage;

static inline size_t tide_longest_rewriting(size_t length) { return 16 * length + 4096; } // NFKC can multiply by 11
// Rewrites a piece that is not empty, over what `out` held. A step that prepends does so only if `prefix`.
void tide_rewrite(const tide_step *step, const char *text, size_t start, size_t end, bool prefix, tide_passage *out);

typedef struct {
  int32_t id, previous, next; // -1 for one that is merged away, and past each end
  int32_t start;              // in the word
} tide_symbol;

typedef struct {
  const tide_tokenizer *t;
  tide_symbol *symbols; // the word's tokens are the chain from the first, unless `count` is 0
  int32_t count;
  uint64_t *heap; // a merge's rank, above the place of its left symbol
  size_t waiting, room;
} tide_word;

// The bytes up to the first place that no merge can cross. Many vocabularies of characters have no other splitting.
size_t tide_first_word(const tide_tokenizer *t, const char *text, size_t length);
void tide_merge(tide_word *w, const char *text, size_t length);

// How far the encoding of a text has come. It starts as zeros.
typedef struct {
  int64_t bytes;
  int32_t cut_steps; // a bit for each step whose piece was cut there, and so has had its prefix
} tide_text_position;

// Gives i32 [2,count] on the CPU, for the text from `position` on: the ids, and the byte at which each starts. Unless
// `special`, a special token is encoded as other text is. If `more` follows, it gives only ids that nothing can change,
// and moves the position past their bytes; no step may then look behind it.
tide_tensor tide_encode(const tide_tokenizer *t, const char *text, size_t length, bool special, bool more,
                        tide_text_position *position);
