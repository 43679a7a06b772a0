// Builds a tokenizer's tables, trusting nothing in the file that they come from.
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "runtime/storage.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

// The bytes 0 to 32, 127 to 160 and 173 are spelled as the characters from U+100 on, and the others as themselves.
static int point_of(int byte) {
  return byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 289 + byte - 127 : byte == 173 ? 323 : byte;
}

static int byte_of(int point) {
  int byte = point < 256 ? point : point < 289 ? point - 256 : point < 323 ? point - 289 + 127 : 173;
  return point_of(byte) == point ? byte : -1;
}

void tide_spell(const char *bytes, size_t length, char *spelled) {
  for (size_t i = 0; i < length; i++) {
    int point = point_of((uint8_t)bytes[i]);
    if (point >= 0x80) *spelled++ = (char)(0xC0 | point >> 6);
    *spelled++ = (char)(point >= 0x80 ? 0x80 | (point & 0x3F) : point);
  }
  *spelled = '\0';
}

size_t tide_token_bytes(const tide_token *token, char *bytes) {
  size_t length = strlen(token->text), count = 0, at = 0;
  while (token->spelled && at < length) {
    tide_character c = tide_utf8_first(token->text + at, length - at);
    if (byte_of(c.point) < 0) break;
    bytes[count++] = (char)byte_of(c.point), at += c.bytes;
  }
  return at == length ? count : (memcpy(bytes, token->text, length), length);
}

// The vocabulary's entry for this token, or else the free one where it belongs.
static tide_pair *find_spelled(const tide_tokenizer *t, const char *spelled, tide_pair *key) {
  for (*key = (tide_pair){(int32_t)XXH3_64bits(spelled, strlen(spelled))};; key->right++) {
    tide_pair *entry = tide_find_pair(&t->vocabulary, key->left, key->right);
    if (!entry->value || strcmp(t->tokens[entry->id].text, spelled) == 0) return entry;
  }
}

int32_t tide_token_id(const tide_tokenizer *t, const char *spelled) {
  const tide_pair *entry = find_spelled(t, spelled, &(tide_pair){0});
  return entry->value ? entry->id : -1;
}

// Keeps the table at most half full once `more` pairs are in it.
static void reserve_pairs(tide_pairs *pairs, size_t more) {
  if (pairs->at && 2 * (pairs->count + more) <= pairs->mask + 1) return;
  size_t size = 16;
  while (size < 2 * (pairs->count + more)) size *= 2;
  tide_pairs larger = {tide_checked(calloc(size, sizeof(tide_pair))), size - 1, pairs->count};
  for (size_t i = 0; pairs->at && i <= pairs->mask; i++)
    if (pairs->at[i].value) *tide_find_pair(&larger, pairs->at[i].left, pairs->at[i].right) = pairs->at[i];
  free(pairs->at);
  *pairs = larger;
}

static tide_token *claim_id(tide_tokenizer *t, int64_t id, const char *text) {
  if (id < 0 || id >= TIDE_MAX_IDS)
    tide_fail("the id of '%.60s' must be an integer from 0 to %d", text, TIDE_MAX_IDS - 1);
  if (id >= t->capacity) {
    tide_token *larger = tide_checked(calloc(2 * id + 1, sizeof *larger));
    if (t->tokens) memcpy(larger, t->tokens, t->size * sizeof *larger);
    free(t->tokens);
    t->tokens = larger, t->capacity = (int32_t)(2 * id + 1);
  }
  if (id >= t->size) t->size = (int32_t)id + 1;
  tide_token *token = &t->tokens[id];
  if (token->text && strcmp(token->text, text) != 0)
    tide_fail("'%.60s' and '%.60s' both have the id %d", token->text, text, (int)id);
  if (!token->text) token->text = tide_checked(strdup(text));
  return token;
}

void tide_add_to_vocabulary(tide_tokenizer *t, int64_t id, const char *spelled) {
  claim_id(t, id, spelled)->spelled = true;
  reserve_pairs(&t->vocabulary, 1);
  tide_pair key, *entry = find_spelled(t, spelled, &key);
  *entry = (tide_pair){key.left, key.right, (int32_t)++t->vocabulary.count, (int32_t)id};
}

void tide_finish_vocabulary(tide_tokenizer *t) {
  if (t->size == 0) tide_fail("model.vocab must be an object with some tokens");
  reserve_pairs(&t->merges, t->vocabulary.count);
  t->match = tide_checked(pcre2_match_data_create(1, NULL));
  t->limits = tide_checked(pcre2_match_context_create(NULL));
  for (int byte = 0; byte < 256; byte++) {
    char spelled[3];
    tide_spell(&(char){(char)byte}, 1, spelled);
    t->byte_ids[byte] = tide_token_id(t, spelled);
  }
}

static int32_t merge_part(const tide_tokenizer *t, const char *spelled) {
  int32_t id = tide_token_id(t, spelled);
  if (id < 0) tide_fail("merge %zu needs '%.60s', which is not in model.vocab", t->merges.count + 1, spelled);
  return id;
}

void tide_add_merge(tide_tokenizer *t, const char *left, size_t left_length, const char *right) {
  reserve_pairs(&t->merges, 1);
  char *joined = memcpy(tide_scratch(left_length + strlen(right) + 1), left, left_length);
  joined[left_length] = '\0';
  tide_pair pair = {merge_part(t, joined), merge_part(t, right)};
  memcpy(joined + left_length, right, strlen(right) + 1);
  pair.id = merge_part(t, joined);
  pair.value = (int32_t)++t->merges.count;
  *tide_find_pair(&t->merges, pair.left, pair.right) = pair;
}

static pcre2_code *compile(const char *pattern) {
  int problem = 0;
  size_t at = 0;
  pcre2_code *code =
      pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP, &problem, &at, NULL);
  if (!code) {
    PCRE2_UCHAR reason[200];
    pcre2_get_error_message(problem, reason, sizeof reason);
    tide_fail("the pattern '%.300s' is wrong at byte %zu: %s", pattern, at, reason);
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD);
  return code;
}

void tide_add_split(tide_tokenizer *t, const char *pattern) {
  if (t->split_count == TIDE_MAX_SPLITS) tide_fail("pre_tokenizer has more than %d steps", TIDE_MAX_SPLITS);
  pcre2_code *code = compile(pattern);
  t->splits[t->split_count++] = code;
}

void tide_add_token(tide_tokenizer *t, int64_t id, tide_token token) {
  size_t length = strlen(token.text);
  if (length == 0 || length > TIDE_MAX_ADDED_BYTES)
    tide_fail("the added token '%.60s' must have 1 to %d bytes", token.text, TIDE_MAX_ADDED_BYTES);
  int32_t known = tide_token_id(t, token.text);
  if (known >= 0 && known != id) tide_fail("the added token '%.60s' has another id in model.vocab", token.text);
  tide_token *place = claim_id(t, id, token.text);
  token.text = place->text, token.spelled = known >= 0;
  *place = token;
  if (token.single_word && !t->word_character)
    t->word_character = compile("^[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\x{200C}\\x{200D}]");

  reserve_pairs(&t->trie, length);
  t->starts_added[(uint8_t)token.text[0]] = true;
  if (length > t->longest_added) t->longest_added = length;
  int32_t node = token.normalized;
  for (size_t i = 0; i < length; i++) {
    tide_pair *edge = tide_find_pair(&t->trie, node, (uint8_t)token.text[i]);
    if (!edge->value) *edge = (tide_pair){node, (uint8_t)token.text[i], (int32_t)t->trie.count++ + 2, -1};
    if (i + 1 == length) edge->id = (int32_t)id;
    node = edge->value;
  }
}

void tide_free_tokenizer(tide_tokenizer *t) {
  for (int32_t id = 0; id < t->size; id++) free((char *)t->tokens[id].text);
  free(t->tokens), free(t->vocabulary.at), free(t->merges.at), free(t->trie.at);
  for (int i = 0; i < t->split_count; i++) pcre2_code_free(t->splits[i]);
  pcre2_code_free(t->word_character), pcre2_match_data_free(t->match), pcre2_match_context_free(t->limits);
}
