// Text to ids. Each of the tokenizer's steps takes a piece of text and hands pieces to the next: it cuts out added
// tokens, rewrites the piece or splits it. What comes out of the last is words, which merge.c encodes.
//
// A text may come in parts. The last piece at each step is then `open`: more may join it. PCRE2's partial matching
// tells which of its words that could change, and encoding stops before the first of them.
#include <string.h>

#include "runtime/storage.h"
#include "runtime/tensor.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

enum { MAX_TEXT_BYTES = 100000000, MATCH_STEPS = 10000000, MATCH_STEPS_PER_BYTE = 16 };

typedef struct {
  tide_passage *text;
  size_t start, end;
  bool open;
} piece;

typedef struct {
  const tide_tokenizer *t;
  bool special;
  tide_text_position from; // a step's bit is cleared once its first piece has come
  // Of an open piece: where the first word that is left for later starts, in the text of the step that has just
  // returned; the steps whose pieces that cuts; and whether encoding cannot go on from there after all.
  size_t stop;
  int32_t cut_steps;
  bool bad_stop;
  int32_t *tokens; // pairs of an id and where it starts in the caller's text
  size_t count, room;
  tide_word word;
  tide_passage rewritten[TIDE_MAX_STEPS];
} encoder;

static piece part(piece whole, size_t start, size_t end, bool open) { return (piece){whole.text, start, end, open}; }

static size_t origin(const tide_passage *text, size_t at) {
  for (; text->source; text = text->source) at = text->origins[at];
  return at;
}

static void emit(encoder *e, int32_t id, const tide_passage *text, size_t at) {
  if (e->count == e->room) {
    e->room *= 2;
    e->tokens = memcpy(tide_scratch(2 * e->room * sizeof *e->tokens), e->tokens, 2 * e->count * sizeof *e->tokens);
  }
  e->tokens[2 * e->count] = id, e->tokens[2 * e->count++ + 1] = (int32_t)origin(text, at);
}

static void encode_words(encoder *e, piece p) {
  for (size_t at = p.start, length; at < p.end; at += length) {
    length = tide_first_word(e->t, p.text->bytes + at, p.end - at);
    if (p.open && at + length == p.end) return (void)(e->stop = at);
    tide_merge(&e->word, p.text->bytes + at, length);
    for (int32_t i = e->word.count > 0 ? 0 : -1; i >= 0; i = e->word.symbols[i].next)
      emit(e, e->word.symbols[i].id, p.text, at + e->word.symbols[i].start);
  }
}

// Looks in a piece, beginning at `from`. The match's bounds count from its start. In an open piece, a match that more
// text could change runs to the end.
static bool find(const encoder *e, const pcre2_code *pattern, piece p, size_t from) {
  tide_passage *text = p.text;
  if (!text->has_classes) {
    if (!text->classes || text->classes_room < text->room)
      text->classes = tide_scratch(text->classes_room = text->room);
    tide_reconcile_classes(memcpy(text->classes, text->bytes, text->length), text->length);
    text->has_classes = true;
  }
  int result = pcre2_match(pattern, (PCRE2_SPTR)text->classes + p.start, p.end - p.start, from - p.start,
                           PCRE2_NO_UTF_CHECK | (p.open ? PCRE2_PARTIAL_HARD : 0), e->t->match, e->t->limits);
  if (result >= PCRE2_ERROR_PARTIAL) return result != PCRE2_ERROR_NOMATCH;
  PCRE2_UCHAR reason[200];
  pcre2_get_error_message(result, reason, sizeof reason);
  tide_fail("the tokenizer's pattern cannot split the text from byte %zu: %s", origin(text, from) + 1, reason);
}

static void run(encoder *e, int step, piece p);

static void pass_gap(encoder *e, int step, piece gap) {
  run(e, step + 1, e->t->steps[step].drops_gaps ? part(gap, gap.start, gap.start, gap.open) : gap);
}

// Each match is a piece for the next step, and so is each gap between matches.
static void split(encoder *e, int step, piece p) {
  const size_t *bounds = pcre2_get_ovector_pointer(e->t->match);
  size_t done = p.start;
  for (size_t from = p.start; from < p.end && find(e, e->t->steps[step].pattern, p, from);) {
    const size_t first = p.start + bounds[0], last = p.start + bounds[1];
    const bool may_fail = p.open && last == p.end; // and so join the gap
    pass_gap(e, step, part(p, done, first, may_fail));
    if (may_fail) return;
    run(e, step + 1, part(p, first, last, false));
    from = done = last;
    if (first == last && last < p.end) from += tide_utf8_first(p.text->bytes + last, p.end - last).bytes;
  }
  pass_gap(e, step, part(p, done, p.end, p.open));
}

static void rewrite(encoder *e, int step, piece p) {
  const tide_step *how = &e->t->steps[step];
  const bool begins = !(e->from.cut_steps >> step & 1), is_first = e->from.bytes == 0 && origin(p.text, p.start) == 0;
  e->from.cut_steps &= ~(1 << step);
  tide_passage *out = &e->rewritten[step];
  out->source = p.text, out->limit = p.text->limit;
  tide_rewrite(how, p.text->bytes, p.start, p.end, begins && (is_first || !how->only_first), out);
  size_t end = out->length;
  while (p.open && end > 0 && out->origins[end - 1] == out->origins[out->length - 1]) end--; // a mark may yet follow
  run(e, step + 1, (piece){out, 0, end, p.open});
  if (!p.open) return;
  if (e->stop > 0) e->cut_steps |= 1 << step, e->bad_stop |= out->origins[e->stop] == out->origins[e->stop - 1];
  e->stop = e->stop > 0 ? out->origins[e->stop] : p.start;
}

// The longest added token that starts at *at, which moves past it; or -1.
static int32_t added_at(const encoder *e, int32_t trie, piece p, size_t *at) {
  if (!e->t->starts_added[(uint8_t)p.text->bytes[*at]]) return -1;
  int32_t id = -1, node = trie;
  for (size_t i = *at; i < p.end; i++) {
    const tide_pair *edge = tide_find_pair(&e->t->trie, node, (uint8_t)p.text->bytes[i]);
    if (!edge->value) break;
    if (edge->id >= 0) id = edge->id, *at = i + 1;
    node = edge->value;
  }
  return id;
}

static size_t previous(piece p, size_t at) { return tide_utf8_previous(p.text->bytes, at); }

static bool is_word_at(const encoder *e, piece p, size_t at) {
  return find(e, e->t->word_character, part(p, at, p.end, false), at);
}

static size_t space_at(piece p, size_t at) {
  const tide_character c = tide_utf8_first(p.text->bytes + at, p.end - at);
  return tide_is_space(c.point) ? c.bytes : 0;
}

// Whether a cut at this place leaves each added token whole, and with the neighbours that it looks at.
static bool spares_added(const encoder *e, int32_t trie, piece p, size_t place) {
  const size_t longest = e->t->longest_added;
  for (size_t first = place > p.start + longest ? place - longest : p.start; first <= place; first++) {
    size_t last = first;
    const int32_t id = added_at(e, trie, p, &last);
    if (id < 0 || last < place) continue;
    if ((first < place && place < last) || e->t->tokens[id].single_word || e->t->tokens[id].rstrip) return false;
  }
  return true;
}

// The last place before which no added token, nor the space that one strips, depends on the text that is to come.
static size_t settled_end(const encoder *e, int32_t trie, piece p) {
  if (!e->t->has_added[trie]) return p.end;
  const size_t longest = e->t->longest_added;
  for (size_t place = p.end > p.start + longest ? p.end - longest - 1 : p.start; place > p.start; place--)
    if ((p.text->bytes[place] & 0xC0) != 0x80 && !space_at(p, previous(p, place)) && spares_added(e, trie, p, place))
      return place;
  return p.start;
}

static void cut_out_added(encoder *e, int step, piece whole) {
  const int32_t trie = step > 0;
  const piece p = part(whole, whole.start, whole.open ? settled_end(e, trie, whole) : whole.end, whole.open);
  size_t done = p.start;
  for (size_t at = p.start; at < p.end && e->t->has_added[trie];) {
    size_t first = at;
    const int32_t id = added_at(e, trie, p, &at);
    if (id < 0) {
      at++;
      continue;
    }
    const tide_token *token = &e->t->tokens[id];
    if (token->special && !e->special) continue;
    if (token->single_word && first > p.start && is_word_at(e, p, previous(p, first))) continue;
    if (token->single_word && at < p.end && is_word_at(e, p, at)) continue;
    while (token->lstrip && first > done && space_at(p, previous(p, first))) first = previous(p, first);
    run(e, step + 1, part(p, done, first, false));
    emit(e, id, p.text, first);
    if (at > done) done = at;
    while (token->rstrip && done < p.end && space_at(p, done)) done += space_at(p, done);
  }
  run(e, step + 1, part(p, done, p.end, p.open));
  if (p.open && e->stop < whole.end) e->bad_stop |= !spares_added(e, trie, whole, e->stop);
}

static void run(encoder *e, int step, piece p) {
  if (p.open) e->stop = p.start;
  if (p.start >= p.end) return;
  if (step == e->t->step_count) return encode_words(e, p);
  const tide_step_kind kind = e->t->steps[step].kind;
  (kind == TIDE_CUT_OUT_ADDED ? cut_out_added : kind == TIDE_SPLIT ? split : rewrite)(e, step, p);
}

tide_tensor tide_encode(const tide_tokenizer *t, const char *text, size_t length, bool special, bool more,
                        tide_text_position *position) {
  if (length > MAX_TEXT_BYTES)
    tide_fail("text has %zu bytes, and the most at once is %d; longer ones go in parts to an encoder, which cuts "
              "between words",
              length, MAX_TEXT_BYTES);
  const size_t valid = tide_utf8_valid_bytes(text, length);
  if (valid < length && !(more && tide_utf8_first(text + valid, length - valid).point == TIDE_UTF8_UNFINISHED))
    tide_fail("text is not UTF-8 at byte %zu", (size_t)position->bytes + valid + 1);
  tide_passage whole = {(char *)text, valid, valid + 1, .limit = tide_longest_rewriting(valid)};
  encoder e = {t, special, *position, .room = valid / 4 + 16, .word = {t}};
  e.tokens = tide_scratch(2 * e.room * sizeof *e.tokens);
  pcre2_set_match_limit(t->limits, MATCH_STEPS + MATCH_STEPS_PER_BYTE * length);
  run(&e, 0, (piece){&whole, 0, valid, more});
  if (more && (e.stop == 0 || e.bad_stop))
    e.count = 0;
  else
    *position = (tide_text_position){position->bytes + (int64_t)(more ? e.stop : valid), e.cut_steps};
  const tide_tensor tokens = tide_empty(TIDE_CPU, TIDE_I32, TIDE_SHAPE(2, (int64_t)e.count));
  for (size_t i = 0; i < 2 * e.count; i++) ((int32_t *)tokens.data)[i % 2 * e.count + i / 2] = e.tokens[i];
  return tokens;
}
