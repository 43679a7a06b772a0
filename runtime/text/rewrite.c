// The steps that change a text: Unicode's normal forms, replacements and prefixes.
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "runtime/storage.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

enum { LONGEST_DECOMPOSITION = 18, FIRST_CHANGED = 0xA0, FIRST_JOINING_JAMO = 0x1160, LAST_JOINING_JAMO = 0x11FF };

// Makes room for so many more bytes, and for the origin of the end.
static void reserve(tide_passage *text, size_t more) {
  if (text->length + more < text->room) return;
  if (text->length + more > text->limit) tide_fail("the tokenizer's normalizer makes the text too long");
  tide_passage old = *text;
  text->room = text->length + more + text->room / 2 + 64;
  text->bytes = tide_scratch(text->room), text->origins = tide_scratch(text->room * sizeof *text->origins);
  if (old.length == 0) return;
  memcpy(text->bytes, old.bytes, old.length), memcpy(text->origins, old.origins, old.length * sizeof *old.origins);
}

static void append(tide_passage *text, const char *bytes, size_t count, size_t origin) {
  reserve(text, count);
  for (size_t i = 0; i < count; i++) text->bytes[text->length] = bytes[i], text->origins[text->length++] = origin;
}

static int decompose(int32_t point, const tide_step *step, int32_t parts[LONGEST_DECOMPOSITION]) {
  if (point < FIRST_CHANGED || tide_escapes_normal_forms(point)) return parts[0] = point, 1;
  const utf8proc_option_t options = UTF8PROC_DECOMPOSE | (step->compatible ? UTF8PROC_COMPAT : 0);
  return (int)utf8proc_decompose_char(point, parts, LONGEST_DECOMPOSITION, options, NULL);
}

// Whether a character may move past, or compose with, the one before it.
static bool leans_back(int32_t point, const tide_step *step) {
  if (point < FIRST_CHANGED || tide_escapes_normal_forms(point)) return false;
  int32_t parts[LONGEST_DECOMPOSITION];
  decompose(point, step, parts);
  const utf8proc_category_t category = utf8proc_category(parts[0]);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
         (parts[0] >= FIRST_JOINING_JAMO && parts[0] <= LAST_JOINING_JAMO);
}

typedef struct {
  int32_t starter, combining_class, place, point;
} sort_key;

static int compare_marks(const void *left, const void *right) {
  const sort_key *a = left, *b = right;
  if (a->starter != b->starter) return a->starter - b->starter;
  return a->combining_class != b->combining_class ? a->combining_class - b->combining_class : a->place - b->place;
}

// Normalises the `count` decomposed characters of a cluster. utf8proc's own sort would take quadratic time.
static void append_cluster(tide_passage *out, const tide_step *step, int32_t *points, sort_key *keys, int32_t count,
                           size_t origin) {
  for (int32_t i = 0, starter = 0; i < count; i++) {
    const int combining_class = utf8proc_get_property(points[i])->combining_class;
    starter = combining_class == 0 ? i : starter;
    keys[i] = (sort_key){starter, combining_class, i, points[i]};
  }
  qsort(keys, count, sizeof *keys, compare_marks);
  for (int32_t i = 0; i < count; i++) points[i] = keys[i].point;
  if (step->composes) count = (int32_t)utf8proc_normalize_utf32(points, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  for (int32_t i = 0; i < count; i++) {
    utf8proc_uint8_t bytes[4];
    append(out, (char *)bytes, utf8proc_encode_char(points[i], bytes), origin);
  }
}

// A cluster is a character with those that lean back on it, and is normalised by itself.
static void normalize(const tide_step *step, const char *text, size_t start, size_t end, tide_passage *out) {
  enum { USUAL_ROOM = 64 };
  int32_t *points = (int32_t[USUAL_ROOM]){0};
  sort_key *keys = (sort_key[USUAL_ROOM]){0};
  for (size_t at = start, room = USUAL_ROOM; at < end;) {
    const size_t first = at;
    tide_character c = tide_utf8_first(text + at, end - at);
    const bool escapes = tide_escapes_normal_forms(c.point);
    size_t count = 0;
    do {
      if (count + LONGEST_DECOMPOSITION > room) {
        room *= 2, keys = tide_scratch(room * sizeof *keys);
        points = memcpy(tide_scratch(room * sizeof *points), points, count * sizeof *points);
      }
      count += decompose(c.point, step, points + count), at += c.bytes;
    } while (!escapes && at < end && leans_back((c = tide_utf8_first(text + at, end - at)).point, step));
    if (escapes || at == first + 1)
      append(out, text + first, at - first, first);
    else
      append_cluster(out, step, points, keys, (int32_t)count, first);
  }
}

static bool starts_with(const char *text, size_t length, const char *prefix) {
  return text[0] == prefix[0] && strlen(prefix) <= length && memcmp(text, prefix, strlen(prefix)) == 0;
}

void tide_rewrite(const tide_step *step, const char *text, size_t start, size_t end, bool prefix, tide_passage *out) {
  out->length = 0, out->has_classes = false;
  reserve(out, end - start);
  if (step->kind == TIDE_NORMALIZE) normalize(step, text, start, end, out);
  if (step->kind == TIDE_PREPEND && prefix &&
      !(step->unless_present && starts_with(text + start, end - start, step->to)))
    append(out, step->to, strlen(step->to), start);
  for (size_t at = start; at < end && step->kind != TIDE_NORMALIZE;) {
    const bool replaced = step->kind == TIDE_REPLACE && starts_with(text + at, end - at, step->from);
    const size_t bytes = replaced ? strlen(step->from) : (size_t)tide_utf8_first(text + at, end - at).bytes;
    append(out, replaced ? step->to : text + at, replaced ? strlen(step->to) : bytes, at);
    at += bytes;
  }
  out->origins[out->length] = end;
}
