// A word to ids: its bytes or characters are merged, lowest rank first. A heap orders the merges, so a word of n bytes
// costs n log n.
#include "runtime/storage.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

static const tide_pair *merge_at(const tide_word *w, int32_t place) {
  if (place < 0 || w->symbols[place].id < 0 || w->symbols[place].next < 0) return NULL;
  const tide_pair *merge = tide_find_pair(&w->t->merges, w->symbols[place].id, w->symbols[w->symbols[place].next].id);
  return merge->value ? merge : NULL;
}

static void offer_merge(tide_word *w, int32_t place) {
  const tide_pair *merge = merge_at(w, place);
  if (!merge) return;
  const uint64_t entry = (uint64_t)merge->value << 32 | (uint32_t)place;
  size_t i = w->waiting++;
  for (; i > 0 && w->heap[(i - 1) / 2] > entry; i = (i - 1) / 2) w->heap[i] = w->heap[(i - 1) / 2];
  w->heap[i] = entry;
}

static uint64_t take_merge(tide_word *w) {
  const uint64_t first = w->heap[0], last = w->heap[--w->waiting];
  size_t i = 0;
  for (size_t child = 1; child < w->waiting; i = child, child = 2 * i + 1) {
    child += child + 1 < w->waiting && w->heap[child + 1] < w->heap[child];
    if (last <= w->heap[child]) break;
    w->heap[i] = w->heap[child];
  }
  w->heap[i] = last;
  return first;
}

// Hugging Face too drops what has no token.
static void add_symbol(tide_word *w, int32_t id, size_t start) {
  w->symbols[w->count] = (tide_symbol){id, w->count - 1, w->count + 1, (int32_t)start};
  w->count += id >= 0;
}

// A character with no token falls back on those of its bytes, or else is unknown. As in Hugging Face, an unknown one
// waits for the next that is known, so bytes may overtake it.
static void add_characters(tide_word *w, const char *text, size_t length) {
  const tide_tokenizer *t = w->t;
  int32_t unknown = -1;
  tide_character c;
  for (size_t at = 0; at < length; at += c.bytes) {
    c = tide_utf8_first(text + at, length - at);
    const tide_pair *known = tide_find_pair(&t->characters, c.point, TIDE_ALONE);
    bool falls_back = !known->value;
    for (int i = 0; falls_back && i < c.bytes; i++) falls_back = t->byte_ids[(uint8_t)text[at + i]] >= 0;
    for (int i = 0; falls_back && i < c.bytes; i++) add_symbol(w, t->byte_ids[(uint8_t)text[at + i]], at);
    if (falls_back) continue;
    if (known->value || !t->fuses_unknown) add_symbol(w, unknown, at);
    if (known->value) add_symbol(w, known->id, at);
    unknown = known->value ? -1 : t->unknown_id;
  }
  if (unknown >= 0) add_symbol(w, unknown, length - 1);
}

void tide_merge(tide_word *w, const char *text, size_t length) {
  if (length >= w->room) {
    w->room = length + 1 > 2 * w->room ? length + 1 : 2 * w->room;
    w->symbols = tide_scratch(w->room * sizeof *w->symbols);
    w->heap = tide_scratch(2 * w->room * sizeof *w->heap); // each merge takes one entry and adds at most two
  }
  w->count = 0;
  if (w->t->ignore_merges) {
    tide_spell(w->t, text, length, (char *)w->heap);
    add_symbol(w, tide_token_id(w->t, (char *)w->heap), 0);
  }
  if (w->count == 0 && w->t->byte_level)
    for (size_t i = 0; i < length; i++) add_symbol(w, w->t->byte_ids[(uint8_t)text[i]], i);
  else if (w->count == 0)
    add_characters(w, text, length);
  if (w->count == 0) return;
  tide_symbol *symbols = w->symbols;
  symbols[w->count - 1].next = -1;
  for (int32_t place = 0; place < w->count; place++) offer_merge(w, place);
  while (w->waiting > 0) {
    const uint64_t entry = take_merge(w);
    const int32_t place = (int32_t)entry;
    const tide_pair *merge = merge_at(w, place);
    if (!merge || merge->value != (int32_t)(entry >> 32)) continue; // a neighbour has merged since
    tide_symbol *left = &symbols[place], *right = &symbols[left->next];
    left->id = merge->id, left->next = right->next, right->id = -1;
    if (left->next >= 0) symbols[left->next].previous = place;
    offer_merge(w, left->previous), offer_merge(w, place);
  }
}

size_t tide_first_word(const tide_tokenizer *t, const char *text, size_t length) {
  if (t->byte_level || t->ignore_merges) return length;
  tide_character c;
  for (size_t at = 0, previous = TIDE_ALONE; at < length; at += c.bytes) {
    c = tide_utf8_first(text + at, length - at);
    const bool known = tide_find_pair(&t->characters, c.point, TIDE_ALONE)->value;
    if (known && previous != TIDE_ALONE && !tide_find_pair(&t->characters, (int32_t)previous, c.point)->value)
      return at;
    previous = known ? c.point : TIDE_ALONE;
  }
  return length;
}
