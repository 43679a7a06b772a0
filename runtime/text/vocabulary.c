// Builds a tokenizer's tables, trusting nothing in the file that they come from.
#include <stdio.h>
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

void tide_spell(const tide_tokenizer *t, const char *bytes, size_t length, char *spelled) {
  for (size_t i = 0; i < length; i++) {
    const int point = t->byte_level ? point_of((uint8_t)bytes[i]) : (uint8_t)bytes[i];
    const bool takes_two = t->byte_level ? point >= 0x80 : point == 0;
    if (takes_two) *spelled++ = (char)(0xC0 | point >> 6);
    *spelled++ = (char)(takes_two ? 0x80 | (point & 0x3F) : point);
  }
  *spelled = '\0';
}

static tide_character spelled_character(const char *spelled, size_t length) {
  return (uint8_t)spelled[0] == 0xC0 ? (tide_character){0, 2} : tide_utf8_first(spelled, length);
}

size_t tide_token_bytes(const tide_tokenizer *t, int32_t id, char *bytes) {
  const tide_token *token = &t->tokens[id];
  size_t length = strlen(token->text), count = 0, at = 0;
  for (; !t->byte_level && at < length; at++)
    bytes[count++] = (char)((uint8_t)token->text[at] == 0xC0 ? (at++, 0) : token->text[at]);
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

static void add_characters(tide_tokenizer *t, int32_t left, int32_t right, int32_t id) {
  reserve_pairs(&t->characters, 1);
  tide_pair *entry = tide_find_pair(&t->characters, left, right);
  t->characters.count += !entry->value;
  *entry = (tide_pair){left, right, 1, id};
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
  if (t->byte_level || !spelled[0]) return;
  const tide_character first = spelled_character(spelled, strlen(spelled));
  if (!spelled[first.bytes]) add_characters(t, first.point, TIDE_ALONE, (int32_t)id);
}

void tide_finish_vocabulary(tide_tokenizer *t, const char *unknown) {
  if (t->size == 0) tide_fail("model.vocab must be an object with some tokens");
  reserve_pairs(&t->merges, t->vocabulary.count), reserve_pairs(&t->characters, 1);
  t->match = tide_checked(pcre2_match_data_create(1, NULL));
  t->limits = tide_checked(pcre2_match_context_create(NULL));
  for (int byte = 0; byte < 256; byte++) {
    char spelled[8];
    if (t->byte_level)
      tide_spell(t, &(char){(char)byte}, 1, spelled);
    else
      snprintf(spelled, sizeof spelled, "<0x%02X>", byte);
    t->byte_ids[byte] = t->byte_level || t->byte_fallback ? tide_token_id(t, spelled) : -1;
  }
  t->unknown_id = unknown ? tide_token_id(t, unknown) : -1;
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
  if (t->byte_level || left_length == 0 || !right[0]) return;
  const size_t last = tide_utf8_previous(left, left_length);
  add_characters(t, spelled_character(left + last, left_length - last).point,
                 spelled_character(right, strlen(right)).point, -1);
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

void tide_add_step(tide_tokenizer *t, tide_step step, const char *from, const char *to) {
  if (t->step_count == TIDE_MAX_STEPS)
    tide_fail("normalizer and pre_tokenizer have more than %d steps", TIDE_MAX_STEPS - 2);
  if (step.kind == TIDE_SPLIT)
    step.pattern = compile(from);
  else if (snprintf(step.from, sizeof step.from, "%s", from) > TIDE_MAX_STEP_BYTES ||
           snprintf(step.to, sizeof step.to, "%s", to) > TIDE_MAX_STEP_BYTES)
    tide_fail("a replacement or a prefix has more than %d bytes", TIDE_MAX_STEP_BYTES);
  t->steps[t->step_count++] = step;
}

// What a token looks like where it is looked for.
static tide_passage as_found(const tide_tokenizer *t, tide_token token) {
  tide_passage text = {(char *)token.text, strlen(token.text)};
  for (const tide_step *step = &t->steps[1]; token.normalized && step->kind != TIDE_CUT_OUT_ADDED; step++) {
    tide_passage next = {.limit = tide_longest_rewriting(TIDE_MAX_ADDED_BYTES)};
    tide_rewrite(step, text.bytes, 0, text.length, true, &next);
    if (next.length == 0) tide_fail("the normalizer leaves nothing of the added token '%.60s'", token.text);
    text = next;
  }
  return text;
}

void tide_add_token(tide_tokenizer *t, int64_t id, tide_token token) {
  size_t length = strlen(token.text);
  if (length == 0 || length > TIDE_MAX_ADDED_BYTES)
    tide_fail("the added token '%.60s' must have 1 to %d bytes", token.text, TIDE_MAX_ADDED_BYTES);
  int32_t known = tide_token_id(t, token.text);
  if (known >= 0 && known != id) tide_fail("the added token '%.60s' has another id in model.vocab", token.text);
  tide_token *place = claim_id(t, id, token.text);
  free(place->decoded); // the file may list it twice
  token.text = place->text, token.spelled = known >= 0;
  *place = token;
  if (token.single_word && !t->word_character)
    t->word_character = compile("^[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\x{200C}\\x{200D}]");

  const tide_passage found = as_found(t, token);
  length = found.length;
  if (!t->byte_level && found.bytes != token.text) place->decoded = tide_checked(strndup(found.bytes, length));
  reserve_pairs(&t->trie, length);
  t->starts_added[(uint8_t)found.bytes[0]] = t->has_added[token.normalized] = true;
  if (length > t->longest_added) t->longest_added = length;
  int32_t node = token.normalized;
  for (size_t i = 0; i < length; i++) {
    tide_pair *edge = tide_find_pair(&t->trie, node, (uint8_t)found.bytes[i]);
    if (!edge->value) *edge = (tide_pair){node, (uint8_t)found.bytes[i], (int32_t)t->trie.count++ + 2, -1};
    if (i + 1 == length) edge->id = (int32_t)id;
    node = edge->value;
  }
}

void tide_free_tokenizer(tide_tokenizer *t) {
  for (int32_t id = 0; id < t->size; id++) free((char *)t->tokens[id].text), free(t->tokens[id].decoded);
  free(t->tokens), free(t->vocabulary.at), free(t->merges.at), free(t->trie.at), free(t->characters.at);
  for (int i = 0; i < t->step_count; i++) pcre2_code_free(t->steps[i].pattern);
  pcre2_code_free(t->word_character), pcre2_match_data_free(t->match), pcre2_match_context_free(t->limits);
}
