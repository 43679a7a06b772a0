// Runs BODY on every element of INPUTS tensors, to give those of OUTPUTS tensors. It serves one library function and a
// whole fused one alike. BODY is statements that use INPUT(k, type), NUMBER(k, type), OUTPUT(k, value) and `index`.
// DTYPES lists the operands' types, inputs first.
//
// A thread takes UNROLLED vectors of WIDTH elements along the innermost axis, and loads them all before it computes.
// That axis is a multiple of WIDTH long, or is the only one. A vector moves as one, unless its operand has a bit set
// in:
//   ABSENT    the input is the number of the same position
//   CONSTANT  one element serves the whole vector
//   REVERSED  the input's stride is -1, so its vectors are turned round in registers
//   STRIDED   the elements move one by one, as they are misaligned or not neighbours; an output, only if WIDTH is 1
//   STAGED    the input is dense along the axis CROSS instead. Each block then takes a square tile of those two axes,
//             and first reads that input's tile into shared memory along CROSS, in vectors of CROSS_WIDTH. The
//             outputs' strides then give `index`.
#include "kernels/elementwise/math.cuh"
#include "kernels/elementwise/params.h"

#ifndef STAGED
constexpr int REVERSED = 0, STRIDED = 0, STAGED = 0, CROSS = 0;
#endif
constexpr int OPERANDS = INPUTS + OUTPUTS;

struct map_params {
  map_range range;
  tide_divisor axis[AXES];
  struct {
    void *data;
    i64 stride[AXES];
  } operand[OPERANDS];
  map_number number[NUMBERS + 1];
};

template <int K> using Stored = typename Nth<K, DTYPES>::Type;
template <int K> using Wide = Choose<is_floating<Stored<K>> && sizeof(Stored<K>) < 4, f32, Stored<K>>;
template <int K> constexpr bool is_absent = ABSENT >> K & 1;
template <int K> constexpr bool is_constant = CONSTANT >> K & 1;
template <int K> constexpr bool is_reversed = REVERSED >> K & 1;
template <int K> constexpr bool is_strided = STRIDED >> K & 1;
template <int K> constexpr bool is_staged = STAGED >> K & 1;

// N elements of each of the operands from 0 to K.
template <int K, int N> struct Registers : Registers<K - 1, N> {
  Vector<Stored<K>, is_constant<K> ? 1 : N> loaded;
  Wide<K> at[N];
};
template <int N> struct Registers<-1, N> {};
template <int K, int N> TIDE_INLINE Registers<K, N> &of(Registers<OPERANDS - 1, N> &all) { return all; }

// Where a vector lies. The innermost coordinate is in elements.
template <int N> struct Coordinates {
  INDEX along[AXES];

  TIDE_INLINE void find(const map_params &p, INDEX vector) {
    UNROLL for (int axis = 0; axis < AXES - 1; axis++) along[axis] = divide(vector, p.axis[axis]);
    along[AXES - 1] = vector;
    along[0] *= N;
  }

  template <int K> TIDE_INLINE i64 offset(const map_params &p) const {
    i64 sum = is_strided<K> || is_staged<K> ? along[0] * p.operand[K].stride[0] : is_constant<K> ? 0 : along[0];
    if (is_reversed<K>) sum = 1 - N - sum;
    UNROLL for (int axis = 1; axis < AXES; axis++) sum += along[axis] * p.operand[K].stride[axis];
    return sum;
  }
};

// An element of a staged input's tile. A bank of padding after each row spreads a column over the banks, and two more
// after every 32 rows keep apart the threads that are that far from each other.
template <int K> TIDE_INLINE Stored<K> &in_tile(int along, int across) {
  constexpr int BANK = sizeof(Stored<K>) < 4 ? 4 / sizeof(Stored<K>) : 1, PITCH = MAP_TILE + BANK;
  alignas(8) __shared__ Stored<K> tile[MAP_TILE * PITCH + 2 * BANK];
  return tile[along * PITCH + along / WARP * 2 * BANK + across];
}

template <int K, int N>
TIDE_INLINE void load_inputs(Registers<OPERANDS - 1, N> &all, const map_params &p, const Coordinates<N> &at) {
  if constexpr (K < INPUTS) {
    auto &loaded = of<K>(all).loaded;
    if constexpr (is_staged<K>) {
      UNROLL for (int i = 0; i < N; i++) {
        loaded.at[i] = in_tile<K>(at.along[0] % MAP_TILE / N * N + i, at.along[CROSS] % MAP_TILE);
      }
    } else if constexpr (is_strided<K>) {
      const Stored<K> *first = static_cast<const Stored<K> *>(p.operand[K].data) + at.template offset<K>(p);
      UNROLL for (int i = 0; i < N; i++) loaded.at[i] = first[i * p.operand[K].stride[0]];
    } else if constexpr (!is_absent<K>) {
      loaded = fetch<Stored<K>, (is_constant<K> ? 1 : N)>(p.operand[K].data, at.template offset<K>(p));
    }
    load_inputs<K + 1>(all, p, at);
  }
}

template <int K, int N> TIDE_INLINE void widen_inputs(Registers<OPERANDS - 1, N> &all) {
  if constexpr (K < INPUTS) {
    if constexpr (is_constant<K> || is_reversed<K> || is_strided<K> || is_staged<K>) {
      UNROLL for (int i = 0; i < N; i++) {
        of<K>(all).at[i] = convert<Wide<K>>(of<K>(all).loaded.at[is_constant<K> ? 0 : is_reversed<K> ? N - 1 - i : i]);
      }
    } else if constexpr (!is_absent<K>) {
      widen(of<K>(all).at, of<K>(all).loaded);
    }
    widen_inputs<K + 1>(all);
  }
}

template <int K, int N>
TIDE_INLINE void store_outputs(Registers<OPERANDS - 1, N> &all, const map_params &p, const Coordinates<N> &at) {
  if constexpr (K < OPERANDS) {
    store<Stored<K>>(p.operand[K].data, at.template offset<K>(p), of<K>(all).at);
    store_outputs<K + 1>(all, p, at);
  }
}

#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) input<k, type>(all, p, i)
#define OUTPUT(k, value) of<INPUTS + k>(all).at[i] = convert<Wide<INPUTS + k>>(value);

template <int K, class To, int N> TIDE_INLINE To input(Registers<OPERANDS - 1, N> &all, const map_params &p, int i) {
  if constexpr (K >= INPUTS)
    return 0;
  else if constexpr (is_absent<K>)
    return NUMBER(K, To);
  else
    return convert<To>(of<K>(all).at[i]);
}

// Maps the vectors that `locate` finds at first, first + step and so on: up to COUNT, of which the first is below
// `end`.
template <int COUNT, int N, class Locate>
TIDE_INLINE void map(const map_params &p, INDEX first, INDEX step, INDEX end, Locate locate) {
  Registers<OPERANDS - 1, N> registers[COUNT];
  Coordinates<N> coordinates[COUNT];
  // All loads are issued before any is used, so that their latencies overlap. A branch here would make each wait for
  // the last, so a vector past the end loads the first again.
  UNROLL for (int u = 0; u < COUNT; u++) {
    INDEX vector = first + u * step;
    locate(coordinates[u], vector < end ? vector : first);
    load_inputs<0>(registers[u], p, coordinates[u]);
  }
  UNROLL for (int u = 0; u < COUNT; u++) {
    INDEX vector = first + u * step;
    if (u > 0 && vector >= end) return;
    Registers<OPERANDS - 1, N> &all = registers[u];
    widen_inputs<0>(all);
    UNROLL for (int i = 0; i < N; i++) {
      [[maybe_unused]] INDEX index = (STAGED ? coordinates[u].template offset<INPUTS>(p) : vector * N) + i;
      BODY
    }
    store_outputs<INPUTS>(all, p, coordinates[u]);
  }
}

#if STAGED
// The tile starts at `corner`, and has `length` elements along the innermost axis and `breadth` along CROSS.
template <int K> TIDE_INLINE void stage(const map_params &p, const Coordinates<1> &corner, int length, int breadth) {
  if constexpr (is_staged<K>) {
    constexpr int LANES = MAP_TILE / CROSS_WIDTH, STEP = MAP_THREADS / LANES, COUNT = MAP_TILE / STEP;
    int first = threadIdx.x / LANES, across = threadIdx.x % LANES * CROSS_WIDTH;
    i64 start = corner.offset<K>(p) + (across < breadth ? across : 0);
    Vector<Stored<K>, CROSS_WIDTH> loaded[COUNT];
    UNROLL for (int u = 0; u < COUNT; u++) {
      i64 offset = start + min(first + u * STEP, length - 1) * p.operand[K].stride[0];
      loaded[u] = fetch<Stored<K>, CROSS_WIDTH>(p.operand[K].data, offset);
    }
    UNROLL for (int u = 0; u < COUNT; u++) {
      UNROLL for (int i = 0; i < CROSS_WIDTH; i++) in_tile<K>(first + u * STEP, across + i) = loaded[u].at[i];
    }
  }
  if constexpr (K + 1 < INPUTS) stage<K + 1>(p, corner, length, breadth);
}

KERNEL(ENTRY, map_params, MAP_THREADS) {
  Coordinates<1> corner;
  corner.find(p, blockIdx.x);
  corner.along[0] *= MAP_TILE, corner.along[CROSS] *= MAP_TILE;
  int length = tide_min(p.range.length - corner.along[0], MAP_TILE);
  int breadth = tide_min(p.range.breadth - corner.along[CROSS], MAP_TILE);
  stage<0>(p, corner, length, breadth);
  __syncthreads();
  constexpr int LANES = MAP_TILE / WIDTH, STEP = MAP_THREADS / LANES;
  int along = threadIdx.x % LANES * WIDTH;
#pragma unroll 1
  for (int first = threadIdx.x / LANES; along < length && first < breadth; first += UNROLLED * STEP) {
    map<UNROLLED, WIDTH>(p, first, STEP, breadth, [&](auto &at, INDEX across) {
      UNROLL for (int axis = 0; axis < AXES; axis++) at.along[axis] = corner.along[axis];
      at.along[0] += along, at.along[CROSS] += across;
    });
  }
}
#else
KERNEL(ENTRY, map_params, MAP_THREADS) {
  INDEX count = p.range.count, vectors = count / WIDTH, first = INDEX(blockIdx.x) * p.range.block_step + threadIdx.x;
  auto locate = [&](auto &at, INDEX vector) { at.find(p, vector); };
  if (first < vectors) map<UNROLLED, WIDTH>(p, first, p.range.unroll_step, vectors, locate);
  if constexpr (AXES == 1 && WIDTH > 1) {
    if (first < count % WIDTH) map<1, 1>(p, vectors * WIDTH + first, 0, count, locate);
  }
}
#endif
