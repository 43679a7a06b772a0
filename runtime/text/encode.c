// Text to ids in three stages: added tokens are cut out, patterns split the rest into words, and each word's bytes are
// merged, lowest rank first. A heap orders the merges, so a word of n bytes costs n log n.
//
// A text may come in parts. The last piece at each stage is then `open`: more may join it. PCRE2's partial matching
// tells which of its words that could change, and encoding stops before the first of them.
#include <string.h>

#include "runtime/storage.h"
#include "runtime/tensor.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

enum { MAX_TEXT_BYTES = 100000000, MATCH_STEPS = 10000000, MATCH_STEPS_PER_BYTE = 16, TRIES = 2 };
enum { FIRST = 1 }; // where the text starts in the encoder's copies, after a spare byte for a prefix space

typedef struct {
  int32_t id, previous, next; // -1 for one that is merged away, and past each end
} symbol;

typedef struct {
  const tide_tokenizer *t;
  bool special;
  char *text, *matched;        // patterns see the second
  bool was_prefixed, prefixed; // as in tide_text_position, at the start and at the stop
  size_t stop;                 // where the first word that is left for later starts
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

// Looks in the piece from `start` to `end`, beginning at `from`. The match's bounds count from `start`. In an open
// piece, a match that more text could change runs to the end.
static bool find(const encoder *e, const pcre2_code *pattern, size_t start, size_t from, size_t end, bool open) {
  int result = pcre2_match(pattern, (PCRE2_SPTR)e->matched + start, end - start, from - start,
                           PCRE2_NO_UTF_CHECK | (open ? PCRE2_PARTIAL_HARD : 0), e->t->match, e->t->limits);
  if (result >= PCRE2_ERROR_PARTIAL) return result != PCRE2_ERROR_NOMATCH;
  PCRE2_UCHAR reason[200];
  pcre2_get_error_message(result, reason, sizeof reason);
  tide_fail("the tokenizer's pattern cannot split the text from byte %zu: %s", from, reason);
}

static void split(encoder *e, int step, size_t start, size_t end, bool open);

// Each match is a piece for the next step, and so is each gap between matches.
static void isolate(encoder *e, int step, size_t start, size_t end, bool open) {
  if (step == e->t->split_count) return open ? (void)(e->stop = start) : encode_word(e, e->text + start, end - start);
  const size_t *bounds = pcre2_get_ovector_pointer(e->t->match);
  size_t done = start;
  for (size_t from = start; from < end && find(e, e->t->splits[step], start, from, end, open);) {
    const size_t first = start + bounds[0], last = start + bounds[1];
    if (open && last == end) return split(e, step + 1, done, first, true); // the match may yet fail, and join the gap
    split(e, step + 1, done, first, false), split(e, step + 1, first, last, false);
    from = done = last;
    if (first == last && last < end) from += tide_utf8_first(e->text + last, end - last).bytes;
  }
  split(e, step + 1, done, end, open);
}

static void split(encoder *e, int step, size_t start, size_t end, bool open) {
  if (open) e->stop = start;
  if (start >= end) return;
  if (step != e->t->prefix_space_at) return isolate(e, step, start, end, open);
  const size_t spaced = e->text[start] == ' ' || (start == FIRST && e->was_prefixed) ? start : start - 1;
  const char borrowed[] = {e->text[spaced], e->matched[spaced]};
  if (spaced < start) e->text[spaced] = e->matched[spaced] = ' ';
  isolate(e, step, spaced, end, open);
  e->text[spaced] = borrowed[0], e->matched[spaced] = borrowed[1];
  if (open) e->prefixed = e->stop > spaced, e->stop = e->prefixed ? e->stop : start;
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

static bool is_word_at(const encoder *e, size_t at, size_t end) {
  return find(e, e->t->word_character, at, at, end, false);
}

static size_t space_at(const encoder *e, size_t at, size_t end) {
  const tide_character c = tide_utf8_first(e->text + at, end - at);
  return tide_is_space(c.point) ? c.bytes : 0;
}

static void cut_out_added(encoder *e, int trie, size_t start, size_t end, bool open) {
  if (trie == TRIES) return split(e, 0, start, end, open);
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
    cut_out_added(e, trie + 1, done, first, false);
    e->ids[e->count++] = id;
    if (at > done) done = at;
    while (token->rstrip && done < end && space_at(e, done, end)) done += space_at(e, done, end);
  }
  cut_out_added(e, trie + 1, done, end, open);
}

// Whether a cut at this place leaves each added token whole, and with the neighbours that it looks at.
static bool spares_added(const encoder *e, size_t place, size_t end) {
  for (size_t first = place > e->t->longest_added ? place - e->t->longest_added : FIRST; first <= place; first++)
    for (int trie = 0; trie < TRIES; trie++) {
      size_t last = first;
      const int32_t id = added_at(e, trie, &last, end);
      if (id < 0 || last < place) continue;
      if ((first < place && place < last) || e->t->tokens[id].single_word || e->t->tokens[id].rstrip) return false;
    }
  return true;
}

// The last place before which no added token, nor the space that one strips, depends on the text that is to come.
static size_t settled_end(const encoder *e, size_t end) {
  for (size_t place = end > e->t->longest_added + FIRST ? end - e->t->longest_added - 1 : FIRST; place > FIRST; place--)
    if ((e->text[place] & 0xC0) != 0x80 && !space_at(e, tide_utf8_previous(e->text, place), end) &&
        spares_added(e, place, end))
      return place;
  return FIRST;
}

static char *copy_after_spare_byte(const char *text, size_t length) {
  char *copy = tide_scratch(length + 1);
  copy[0] = ' ';
  memcpy(copy + 1, text, length);
  return copy;
}

tide_tensor tide_encode(const tide_tokenizer *t, const char *text, size_t length, bool special, bool more,
                        tide_text_position *position) {
  if (length > MAX_TEXT_BYTES)
    tide_fail("text has %zu bytes, and the most at once is %d; longer ones go in parts to an encoder, which cuts "
              "between words",
              length, MAX_TEXT_BYTES);
  const size_t valid = tide_utf8_valid_bytes(text, length), end = FIRST + valid;
  if (valid < length && !(more && tide_utf8_first(text + valid, length - valid).point == TIDE_UTF8_UNFINISHED))
    tide_fail("text is not UTF-8 at byte %zu", (size_t)position->bytes + valid + 1);
  const int64_t most = (int64_t)length * (t->prefix_space_at < 0 ? 1 : 2);
  const tide_tensor ids = tide_empty(TIDE_CPU, TIDE_I32, TIDE_SHAPE(most));
  encoder e = {t,
               special,
               copy_after_spare_byte(text, length),
               copy_after_spare_byte(text, length),
               .was_prefixed = position->prefixed,
               .stop = end,
               .ids = (int32_t *)ids.data};
  tide_reconcile_classes(e.matched + FIRST, valid);
  pcre2_set_match_limit(t->limits, MATCH_STEPS + MATCH_STEPS_PER_BYTE * length);
  cut_out_added(&e, 0, FIRST, more ? settled_end(&e, end) : end, more);
  if (more && (e.stop == FIRST || !spares_added(&e, e.stop, end))) return tide_narrow(&ids, 0, 0, 0);
  *position = (tide_text_position){position->bytes + (int64_t)(e.stop - FIRST), e.prefixed};
  return tide_narrow(&ids, 0, 0, e.count);
}
