// The traits of every dtype, for host code, kernels and Lua. docs/architecture.md says how to add one.
#pragma once

// In order of promotion.
typedef enum { TIDE_LOGICAL, TIDE_INTEGRAL, TIDE_FLOATING } tide_dtype_kind;

// The name is also the type in device code. Digits are the bits of precision, without the sign, and `least` is the
// lowest finite value. Sums are kept in the accumulator. The rest are the codes and names of cuBLASLt (-1 where it has
// no product), NCCL (bytes, where it only copies), DLPack, safetensors and PyTorch.
// clang-format off
#define TIDE_DTYPE_TABLE(ROW)                                                                                          \
  /*  id      name  bytes  kind       digits  least            accumulator  in other libraries */                      \
  ROW(BOOL,   bool,   1, TIDE_LOGICAL,  1,  0,                       I64, -1, 1,  6, "BOOL",    "bool")                \
  ROW(U8,     u8,     1, TIDE_INTEGRAL, 8,  0,                       I64, -1, 1,  1, "U8",      "uint8")               \
  ROW(I32,    i32,    4, TIDE_INTEGRAL, 31, -0x1p31,                 I64, -1, 2,  0, "I32",     "int32")               \
  ROW(I64,    i64,    8, TIDE_INTEGRAL, 63, -0x1p63,                 I64, -1, 4,  0, "I64",     "int64")               \
  ROW(F16,    f16,    2, TIDE_FLOATING, 11, -65504,                  F32,  2, 6,  2, "F16",     "float16")             \
  ROW(BF16,   bf16,   2, TIDE_FLOATING, 8,  -0x1.fep127,             F32, 14, 9,  4, "BF16",    "bfloat16")            \
  ROW(F32,    f32,    4, TIDE_FLOATING, 24, -0x1.fffffep127,         F32,  0, 7,  2, "F32",     "float32")             \
  ROW(F64,    f64,    8, TIDE_FLOATING, 53, -0x1.fffffffffffffp1023, F64,  1, 8,  2, "F64",     "float64")             \
  ROW(F8E4M3, f8e4m3, 1, TIDE_FLOATING, 4,  -448,                    F32, 28, 1, 10, "F8_E4M3", "float8_e4m3fn")       \
  ROW(F8E5M2, f8e5m2, 1, TIDE_FLOATING, 3,  -57344,                  F32, 29, 1, 12, "F8_E5M2", "float8_e5m2")
// clang-format on
