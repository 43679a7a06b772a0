// OUT = EXPRESSION of up to three inputs, of types X, Y and Z, computed in COMPUTE.
//
// A thread takes TURNS vectors of WIDTH elements, and loads them all before it computes. When WIDTH is above 1, each
// operand is dense and aligned along the innermost axis, or has its bit set in CONSTANT; and that axis is a multiple of
// WIDTH long, or is the only one.
#include "kernels/elementwise/math.cuh"
#include "kernels/elementwise/params.h"

struct Number;

TIDE_SHARED i64 offset_of(const map_params &p, int operand, INDEX element) {
  if (AXES == 1 && WIDTH > 1) return CONSTANT >> operand & 1 ? 0 : element;
  i64 offset = 0;
  UNROLL for (int axis = 0; axis < AXES; axis++) {
    INDEX size = p.axis[axis].size;
    offset += i64(axis == AXES - 1 ? element : element % size) * p.axis[axis].stride[operand];
    element /= size;
  }
  return offset;
}

template <class T, int OPERAND, int N> TIDE_SHARED void read(COMPUTE (&to)[N], const map_params &p, INDEX element) {
  if constexpr (is_same<T, Number>) {
    UNROLL for (int i = 0; i < N; i++) to[i] = *reinterpret_cast<const COMPUTE *>(&p.number[OPERAND]);
  } else if constexpr (CONSTANT >> OPERAND & 1) {
    COMPUTE value = load_one<T, COMPUTE>(p.data[OPERAND], offset_of(p, OPERAND, element));
    UNROLL for (int i = 0; i < N; i++) to[i] = value;
  } else {
    load<T>(to, p.data[OPERAND], offset_of(p, OPERAND, element));
  }
}

// Maps COUNT vectors of N elements, `step` apart.
template <int COUNT, int N> TIDE_SHARED void map(const map_params &p, INDEX first, INDEX step) {
  COMPUTE in[COUNT][MAP_INPUTS][N];
  UNROLL for (int turn = 0; turn < COUNT; turn++) {
    read<X, 0>(in[turn][0], p, first + turn * step);
    read<Y, 1>(in[turn][1], p, first + turn * step);
    read<Z, 2>(in[turn][2], p, first + turn * step);
  }
  UNROLL for (int turn = 0; turn < COUNT; turn++) {
    COMPUTE out[N];
    UNROLL for (int i = 0; i < N; i++) {
      [[maybe_unused]] COMPUTE x = in[turn][0][i], y = in[turn][1][i], z = in[turn][2][i], g = in[turn][INPUTS - 1][i],
                               index = first + turn * step + i;
      out[i] = Math<COMPUTE, is_half<OUT>>().FORMULA(FUNCTION_NAME)(x, y, z, index);
    }
    store<OUT>(p.data[MAP_OUTPUT], offset_of(p, MAP_OUTPUT, first + turn * step), out);
  }
}

KERNEL(elementwise, map_params, MAP_THREADS) {
  constexpr INDEX STEP = MAP_THREADS * WIDTH;
  INDEX start = blockIdx.x * (TURNS * STEP), count = p.count;
  if (start + TURNS * STEP <= count) return map<TURNS, WIDTH>(p, start + threadIdx.x * WIDTH, STEP);
#pragma unroll 1
  for (INDEX element = start + threadIdx.x; element < count; element += MAP_THREADS) map<1, 1>(p, element, 0);
}
