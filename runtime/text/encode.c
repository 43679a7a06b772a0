// Text to ids in three stages: added tokens are cut out, patterns split the rest into words, and each word's bytes are
// merged, lowest rank first. A heap orders the merges, so a word of n bytes costs n log n.
#include <string.h>

#include "runtime/storage.h"
#include "runtime/tensor.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

enum { MAX_TEXT_BYTES = 100000000, MATCH_STEPS = 10000000, MATCH_STEPS_PER_BYTE = 16, TRIES = 2 };

typedef struct {
  int32_t id, previous, next; // -1 for one that is merged away, and past each end
} symbol;

typedef struct {
  const tide_tokenizer *t;
  bool special;
  char *text, *disguised; // patterns see the second; each has a spare byte in front, for a prefix space
  int32_t *ids;
  int64_t count;
  size_t room; // for a word of this many bytes, in the next two
  symbol *symbols;
  uint64_t *heap; // a merge's rank, above the place of its left symbol
  size_t waiting;
} encoder;

static const tide_pair *merge_at(const encoder *e, int32_t place) {
  if (place < 0 || e->symbols[place].id < 0 || e->symbols[place].next < 0) return NULL;
  const tide_pair *merge = tide_find_pair(&e->t->merges, e->symbols[place].id, e->symbols[e->symbols[place].next].id);
  return merge->value ? merge : NULL;
}

static void offer_merge(encoder *e, int32_t place) {
  const tide_pair *merge = merge_at(e, place);
  if (!merge) return;
  const uint64_t entry = (uint64_t)merge->value << 32 | (uint32_t)place;
  size_t i = e->waiting++;
  for (; i > 0 && e->heap[(i - 1) / 2] > entry; i = (i - 1) / 2) e->heap[i] = e->heap[(i - 1) / 2];
  e->heap[i] = entry;
}

static uint64_t take_merge(encoder *e) {
  const uint64_t first = e->heap[0], last = e->heap[--e->waiting];
  size_t i = 0;
  for (size_t child = 1; child < e->waiting; i = child, child = 2 * i + 1) {
    child += child + 1 < e->waiting && e->heap[child + 1] < e->heap[child];
    if (last <= e->heap[child]) break;
    e->heap[i] = e->heap[child];
  }
  e->heap[i] = last;
  return first;
}

static void encode_word(encoder *e, const char *word, size_t length) {
  if (length > e->room) {
    e->room = length > 2 * e->room ? length : 2 * e->room;
    e->symbols = tide_scratch(e->room * sizeof *e->symbols);
    e->heap = tide_scratch(2 * e->room * sizeof *e->heap); // each merge takes one entry and adds at most two
  }
  if (e->t->ignore_merges) {
    tide_spell(word, length, (char *)e->heap);
    e->ids[e->count] = tide_token_id(e->t, (char *)e->heap);
    if (e->ids[e->count] >= 0) return (void)e->count++;
  }
  symbol *symbols = e->symbols;
  int32_t count = 0;
  for (size_t i = 0; i < length; i++) {
    symbols[count] = (symbol){e->t->byte_ids[(uint8_t)word[i]], count - 1, count + 1};
    count += symbols[count].id >= 0; // Hugging Face too drops a byte that has no token
  }
  if (count == 0) return;
  symbols[count - 1].next = -1;
  for (int32_t place = 0; place < count; place++) offer_merge(e, place);
  while (e->waiting > 0) {
    const uint64_t entry = take_merge(e);
    const int32_t place = (int32_t)entry;
    const tide_pair *merge = merge_at(e, place);
    if (!merge || merge->value != (int32_t)(entry >> 32)) continue; // a neighbour has merged since
    symbol *left = &symbols[place], *right = &symbols[left->next];
    left->id = merge->id, left->next = right->next, right->id = -1;
    if (left->next >= 0) symbols[left->next].previous = place;
    offer_merge(e, left->previous), offer_merge(e, place);
  }
  for (int32_t place = 0; place >= 0; place = symbols[place].next) e->ids[e->count++] = symbols[place].id;
}

// Looks in the piece from `start` to `end`, beginning at `from`. The match's bounds count from `start`.
static bool find(const encoder *e, const pcre2_code *pattern, size_t start, size_t from, size_t end) {
  int result = pcre2_match(pattern, (PCRE2_SPTR)e->disguised + start, end - start, from - start, PCRE2_NO_UTF_CHECK,
                           e->t->match, e->t->limits);
  if (result >= PCRE2_ERROR_NOMATCH) return result >= 0;
  PCRE2_UCHAR reason[200];
  pcre2_get_error_message(result, reason, sizeof reason);
  tide_fail("the tokenizer's pattern cannot split the text from byte %zu: %s", from, reason);
}

static void split(encoder *e, int step, size_t start, size_t end);

// Each match is a piece for the next step, and so is each gap between matches.
static void isolate(encoder *e, int step, size_t start, size_t end) {
  if (step == e->t->split_count) return encode_word(e, e->text + start, end - start);
  const size_t *bounds = pcre2_get_ovector_pointer(e->t->match);
  size_t done = start;
  for (size_t from = start; from < end && find(e, e->t->splits[step], start, from, end);) {
    const size_t first = start + bounds[0], last = start + bounds[1];
    split(e, step + 1, done, first), split(e, step + 1, first, last);
    from = done = last;
    if (first == last && last < end) from += tide_utf8_first(e->text + last, end - last).bytes;
  }
  split(e, step + 1, done, end);
}

static void split(encoder *e, int step, size_t start, size_t end) {
  if (start >= end) return;
  if (step != e->t->prefix_space_at || e->text[start] == ' ') return isolate(e, step, start, end);
  const char borrowed[] = {e->text[start - 1], e->disguised[start - 1]};
  e->text[start - 1] = e->disguised[start - 1] = ' ';
  isolate(e, step, start - 1, end);
  e->text[start - 1] = borrowed[0], e->disguised[start - 1] = borrowed[1];
}

// The longest added token that starts at *at, which moves past it; or -1.
static int32_t added_at(const encoder *e, int32_t trie, size_t *at, size_t end) {
  if (!e->t->starts_added[(uint8_t)e->text[*at]]) return -1;
  int32_t id = -1, node = trie;
  for (size_t i = *at; i < end; i++) {
    const tide_pair *edge = tide_find_pair(&e->t->trie, node, (uint8_t)e->text[i]);
    if (!edge->value) break;
    if (edge->id >= 0) id = edge->id, *at = i + 1;
    node = edge->value;
  }
  return id;
}

static bool is_word_at(const encoder *e, size_t at, size_t end) { return find(e, e->t->word_character, at, at, end); }

static size_t space_at(const encoder *e, size_t at, size_t end) {
  const tide_character c = tide_utf8_first(e->text + at, end - at);
  return tide_is_space(c.point) ? c.bytes : 0;
}

static void cut_out_added(encoder *e, int trie, size_t start, size_t end) {
  if (trie == TRIES) return split(e, 0, start, end);
  size_t done = start;
  for (size_t at = start; at < end;) {
    size_t first = at;
    const int32_t id = added_at(e, trie, &at, end);
    if (id < 0) {
      at++;
      continue;
    }
    const tide_token *token = &e->t->tokens[id];
    if (token->special && !e->special) continue;
    if (token->single_word && first > start && is_word_at(e, tide_utf8_previous(e->text, first), end)) continue;
    if (token->single_word && at < end && is_word_at(e, at, end)) continue;
    while (token->lstrip && first > done && space_at(e, tide_utf8_previous(e->text, first), end))
      first = tide_utf8_previous(e->text, first);
    cut_out_added(e, trie + 1, done, first);
    e->ids[e->count++] = id;
    if (at > done) done = at;
    while (token->rstrip && done < end && space_at(e, done, end)) done += space_at(e, done, end);
  }
  cut_out_added(e, trie + 1, done, end);
}

static char *copy_after_spare_byte(const char *text, size_t length) {
  char *copy = tide_scratch(length + 1);
  copy[0] = ' ';
  memcpy(copy + 1, text, length);
  return copy;
}

tide_tensor tide_encode(const tide_tokenizer *t, const char *text, size_t length, bool special) {
  if (length > MAX_TEXT_BYTES)
    tide_fail("text has %zu bytes, and the most is %d; encode it in parts", length, MAX_TEXT_BYTES);
  const int64_t most = (int64_t)length * (t->prefix_space_at < 0 ? 1 : 2);
  const tide_tensor ids = tide_empty(TIDE_CPU, TIDE_I32, TIDE_SHAPE(most));
  encoder e = {t, special, copy_after_spare_byte(text, length), copy_after_spare_byte(text, length),
               (int32_t *)ids.data};
  tide_disguise(e.disguised + 1, length);
  pcre2_set_match_limit(t->limits, MATCH_STEPS + MATCH_STEPS_PER_BYTE * length);
  cut_out_added(&e, 0, 1, length + 1);
  return tide_narrow(&ids, 0, 0, e.count);
}
