#include "runtime/text/unicode.h"

#include <string.h>

typedef struct {
  int32_t first, last;
} range;

// Added in Unicode 15 and 16; PCRE2 10.42 has 14.
static const range NEW_LETTERS[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D4A, 0x10D65},
    {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x1123F, 0x11240}, {0x11380, 0x11389}, {0x1138B, 0x1138B},
    {0x1138E, 0x1138E}, {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3},
    {0x11BC0, 0x11BE0}, {0x11F02, 0x11F02}, {0x11F04, 0x11F10}, {0x11F12, 0x11F33}, {0x1342F, 0x1342F},
    {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C}, {0x18CFF, 0x18CFF},
    {0x1B132, 0x1B132}, {0x1B155, 0x1B155}, {0x1DF25, 0x1DF2A}, {0x1E030, 0x1E06D}, {0x1E4D0, 0x1E4EB},
    {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0}, {0x2B739, 0x2B739}, {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF}};
static const range NEW_NUMBERS[] = {{0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9}, {0x11F50, 0x11F59},
                                    {0x16130, 0x16139}, {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1D2C0, 0x1D2D3},
                                    {0x1E4F0, 0x1E4F9}, {0x1E5F1, 0x1E5FA}};
static const range NEW_CAPITALS[] = {
    {0x1C89, 0x1C89}, {0xA7CB, 0xA7CC}, {0xA7DA, 0xA7DA}, {0xA7DC, 0xA7DC}, {0x10D50, 0x10D65}};
static const range NEW_SMALL_LETTERS[] = {
    {0x1C8A, 0x1C8A}, {0xA7CD, 0xA7CD}, {0xA7DB, 0xA7DB}, {0x10D70, 0x10D85}, {0x1DF25, 0x1DF2A}};
static const range NEW_MARKS[] = {{0x897, 0x897},     {0xCF3, 0xCF3},     {0xECE, 0xECE},     {0x10D69, 0x10D6D},
                                  {0x10EFC, 0x10EFF}, {0x11241, 0x11241}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2},
                                  {0x113C5, 0x113C5}, {0x113C7, 0x113CA}, {0x113CC, 0x113D0}, {0x113D2, 0x113D2},
                                  {0x113E1, 0x113E2}, {0x11F00, 0x11F01}, {0x11F03, 0x11F03}, {0x11F34, 0x11F3A},
                                  {0x11F3E, 0x11F42}, {0x11F5A, 0x11F5A}, {0x13440, 0x13440}, {0x13447, 0x13455},
                                  {0x1611E, 0x1612F}, {0x1E08F, 0x1E08F}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF}};
// Those of Unicode 10 to 15 that decompose or have a combining class; and U+11A7, which utf8proc 2.8 wrongly composes.
static const range NOT_NORMALIZED[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
    {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1ACE},
    {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},   {0xA7F2, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},
    {0x10781, 0x10785}, {0x10787, 0x107B0}, {0x107B2, 0x107BA}, {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC},
    {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193D, 0x1193E},
    {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99},
    {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1},
    {0x1E030, 0x1E06D}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9}};
static const range SPACES[] = {{0x9, 0xD},       {0x20, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},
                               {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
                               {0x205F, 0x205F}, {0x3000, 0x3000}};
enum { MONGOLIAN_VOWEL_SEPARATOR = 0x180E }; // a space to PCRE2 alone

static bool among(const range *ranges, size_t count, int32_t point) {
  for (size_t i = 0; i < count && ranges[i].first <= point; i++)
    if (point <= ranges[i].last) return true;
  return false;
}
#define AMONG(ranges, point) among(ranges, sizeof(ranges) / sizeof(range), point)

bool tide_is_space(int32_t point) { return AMONG(SPACES, point); }
bool tide_escapes_normal_forms(int32_t point) { return AMONG(NOT_NORMALIZED, point); }

tide_character tide_utf8_first(const char *text, size_t length) {
  const uint8_t lead = (uint8_t)text[0];
  if (lead < 0x80) return (tide_character){lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return (tide_character){TIDE_UTF8_INVALID, 1};
  const int bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and points past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80, high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  int32_t point = lead & 0x7F >> bytes;
  for (int i = 1; i < bytes; i++, low = 0x80, high = 0xBF) {
    if ((size_t)i == length) return (tide_character){TIDE_UTF8_UNFINISHED, i};
    const uint8_t byte = (uint8_t)text[i];
    if (byte < low || byte > high) return (tide_character){TIDE_UTF8_INVALID, i};
    point = point << 6 | (byte & 0x3F);
  }
  return (tide_character){point, bytes};
}

size_t tide_utf8_valid_bytes(const char *text, size_t length) {
  size_t at = 0;
  for (tide_character c; at < length && (c = tide_utf8_first(text + at, length - at)).point >= 0;) at += c.bytes;
  return at;
}

size_t tide_utf8_previous(const char *text, size_t at) {
  do at--;
  while ((text[at] & 0xC0) == 0x80);
  return at;
}

void tide_reconcile_classes(char *text, size_t length) {
  for (size_t at = 0; at < length;) {
    const tide_character c = tide_utf8_first(text + at, length - at);
    if (c.bytes < 3) { // none of these
      at += c.bytes;
      continue;
    }
    if (c.point == MONGOLIAN_VOWEL_SEPARATOR) memcpy(text + at, "\u200B", c.bytes);
    if (AMONG(NEW_LETTERS, c.point)) memcpy(text + at, c.bytes == 3 ? "\uA000" : "\U00020000", c.bytes);
    if (AMONG(NEW_CAPITALS, c.point)) memcpy(text + at, c.bytes == 3 ? "\u1E00" : "\U00010400", c.bytes);
    if (AMONG(NEW_SMALL_LETTERS, c.point)) memcpy(text + at, c.bytes == 3 ? "\u1E01" : "\U00010428", c.bytes);
    if (AMONG(NEW_MARKS, c.point)) memcpy(text + at, c.bytes == 3 ? "\u20D0" : "\U000101FD", c.bytes);
    if (AMONG(NEW_NUMBERS, c.point)) memcpy(text + at, "\U0001D7CE", c.bytes);
    at += c.bytes;
  }
}
