#include "runtime/dtype.h"

#include <math.h>

#include "runtime/float8.h"

#define NAME_OF(id, name, ...) [TIDE_##id] = #name,
const char *const tide_dtype_names[TIDE_DTYPE_COUNT + 1] = {TIDE_DTYPE_TABLE(NAME_OF)};

static bool covers(tide_dtype wide, tide_dtype narrow) {
  const tide_dtype_traits *a = &tide_traits[wide], *b = &tide_traits[narrow];
  return a->kind == b->kind && a->digits >= b->digits && a->least <= b->least;
}

tide_dtype tide_promote(tide_dtype a, tide_dtype b) {
  if (a == b || tide_traits[a].kind != tide_traits[b].kind) return tide_traits[a].kind > tide_traits[b].kind ? a : b;
  tide_dtype best = TIDE_F64;
  for (int next = TIDE_DTYPE_COUNT - 1; next >= 0; next--)
    if (covers(next, a) && covers(next, b) && tide_dtype_size(next) <= tide_dtype_size(best)) best = next;
  return best;
}

bool tide_holds(tide_dtype dtype, double value) {
  const tide_dtype_traits *traits = &tide_traits[dtype];
  return traits->kind == TIDE_FLOATING ||
         (value == floor(value) && value >= traits->least && value < (double)(UINT64_C(1) << traits->digits));
}

static float from_bf16(uint16_t bits) { return (tide_float_bits){.bits = (uint32_t)bits << 16}.value; }

static uint16_t to_bf16(double value) {
  uint32_t bits = (tide_float_bits){(float)value}.bits;
  return isnan(value) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); // ties go to even
}

static float from_f16(uint16_t bits) {
  uint32_t magnitude = bits & 0x7fffU;
  float value = (tide_float_bits){.bits = magnitude << 13}.value * 0x1p112F; // the two exponent biases differ by 112
  if (magnitude >= 0x7c00) value = magnitude == 0x7c00 ? INFINITY : NAN;
  return bits & 0x8000 ? -value : value;
}

static uint16_t to_f16(double value) {
  if (isnan(value)) return 0x7fff;
  uint32_t sign = signbit(value) ? 0x8000 : 0;
  float magnitude = fabsf((float)value);
  if (magnitude >= 65520) return (uint16_t)(sign | 0x7c00);
  if (magnitude < 0x1p-14F) return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F)); // subnormal
  uint32_t bits = (tide_float_bits){magnitude}.bits - (112U << 23);
  return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static float from_f8e4m3(uint8_t code) { return tide_from_float8(code, TIDE_E4M3); }
static float from_f8e5m2(uint8_t code) { return tide_from_float8(code, TIDE_E5M2); }
static uint8_t to_f8e4m3(double value) { return tide_to_float8((float)value, TIDE_E4M3); }
static uint8_t to_f8e5m2(double value) { return tide_to_float8((float)value, TIDE_E5M2); }

static int64_t truncated(double value) {
  if (isnan(value)) return 0;
  return value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

// The stride of 1 has a loop to itself, which the compiler vectorises.
#define LOAD(type, convert)                                                                                            \
  if (stride == 1)                                                                                                     \
    for (int64_t i = 0; i < count; i++) to[i] = convert(((const type *)from)[i]);                                      \
  else                                                                                                                 \
    for (int64_t i = 0; i < count; i++) to[i] = convert(((const type *)from)[i * stride]);                             \
  break

#define STORE(type, convert)                                                                                           \
  if (stride == 1)                                                                                                     \
    for (int64_t i = 0; i < count; i++) ((type *)to)[i] = (type)convert(from[i]);                                      \
  else                                                                                                                 \
    for (int64_t i = 0; i < count; i++) ((type *)to)[i * stride] = (type)convert(from[i]);                             \
  break

// These two have no default, so that the compiler asks for the conversions of a new dtype.
void tide_load(double *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count) {
  switch (dtype) {
  case TIDE_BOOL:
  case TIDE_U8: LOAD(uint8_t, (double));
  case TIDE_I32: LOAD(int32_t, (double));
  case TIDE_I64: LOAD(int64_t, (double));
  case TIDE_F16: LOAD(uint16_t, from_f16);
  case TIDE_BF16: LOAD(uint16_t, from_bf16);
  case TIDE_F32: LOAD(float, (double));
  case TIDE_F64: LOAD(double, (double));
  case TIDE_F8E4M3: LOAD(uint8_t, from_f8e4m3);
  case TIDE_F8E5M2: LOAD(uint8_t, from_f8e5m2);
  }
}

void tide_store(void *to, tide_dtype dtype, int64_t stride, const double *from, int64_t count) {
  switch (dtype) {
  case TIDE_BOOL: STORE(uint8_t, (bool));
  case TIDE_U8: STORE(uint8_t, truncated);
  case TIDE_I32: STORE(int32_t, truncated);
  case TIDE_I64: STORE(int64_t, truncated);
  case TIDE_F16: STORE(uint16_t, to_f16);
  case TIDE_BF16: STORE(uint16_t, to_bf16);
  case TIDE_F32: STORE(float, (float));
  case TIDE_F64: STORE(double, (double));
  case TIDE_F8E4M3: STORE(uint8_t, to_f8e4m3);
  case TIDE_F8E5M2: STORE(uint8_t, to_f8e5m2);
  }
}

void tide_load_integers(int64_t *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count) {
  switch (dtype) {
  case TIDE_BOOL:
  case TIDE_U8: LOAD(uint8_t, (int64_t));
  case TIDE_I32: LOAD(int32_t, (int64_t));
  case TIDE_I64: LOAD(int64_t, (int64_t));
  default:
    for (int64_t i = 0; i < count; i++) {
      double value = 0;
      tide_load(&value, (const char *)from + i * stride * tide_dtype_size(dtype), dtype, 1, 1);
      to[i] = truncated(value);
    }
  }
}

void tide_store_integers(void *to, tide_dtype dtype, int64_t stride, const int64_t *from, int64_t count) {
  switch (dtype) {
  case TIDE_BOOL: STORE(uint8_t, (bool));
  case TIDE_U8: STORE(uint8_t, (uint8_t));
  case TIDE_I32: STORE(int32_t, (int32_t));
  case TIDE_I64: STORE(int64_t, (int64_t));
  default:
    for (int64_t i = 0; i < count; i++)
      tide_store((char *)to + i * stride * tide_dtype_size(dtype), dtype, 1, &(double){(double)from[i]}, 1);
  }
}

double tide_round_to(tide_dtype dtype, double value) {
  if (!tide_is_floating(dtype)) return value;
  _Alignas(double) char stored[sizeof(double)];
  tide_store(stored, dtype, 1, &value, 1);
  tide_load(&value, stored, dtype, 1, 1);
  return value;
}
