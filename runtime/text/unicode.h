// UTF-8, and the few facts about characters that PCRE2 does not supply.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TIDE_UTF8_INVALID = -1, TIDE_UTF8_UNFINISHED = -2 };

typedef struct {
  int32_t point; // or one of the two above
  int bytes;     // of a bad character: as many as one U+FFFD replaces
} tide_character;

tide_character tide_utf8_first(const char *text, size_t length); // length is above 0
size_t tide_utf8_previous(const char *text, size_t at);          // where the character before `at` starts
size_t tide_utf8_valid_bytes(const char *text, size_t length);   // how many come before the first bad character
bool tide_is_space(int32_t point);

// Hugging Face normalises by Unicode 9, so it leaves the later characters where and as they are.
bool tide_escapes_normal_forms(int32_t point);

// Hugging Face splits text with Oniguruma and Unicode 16. This overwrites each character that PCRE2 may class otherwise
// with one of the same size that both agree on.
void tide_reconcile_classes(char *text, size_t length);
