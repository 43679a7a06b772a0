// Runs BODY on every element of INPUTS tensors, to give those of OUTPUTS tensors. It serves one library function and a
// whole fused one alike. BODY is statements that use INPUT(k, type), NUMBER(k, type), OUTPUT(k, value) and `index`.
// DTYPES lists the operands' types, inputs first.
//
// A thread takes UNROLLED vectors of WIDTH elements, and loads them all before it computes. When WIDTH is above 1, each
// operand is dense and aligned along the innermost axis, or has its bit set in CONSTANT; and that axis is a multiple of
// WIDTH long, or is the only one. An input whose bit is set in ABSENT is the number of the same position.
#include "kernels/elementwise/math.cuh"
#include "kernels/elementwise/params.h"

constexpr int OPERANDS = INPUTS + OUTPUTS;

struct map_params {
  map_range range;
  map_axis axis[AXES];
  struct {
    void *data;
    i64 stride[AXES];
  } operand[OPERANDS];
  map_number number[NUMBERS + 1];
};

template <int K, class First, class... Rest> struct Nth : Nth<K - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using Type = First; };
template <int K> using Stored = typename Nth<K, DTYPES>::Type;
template <int K> using Wide = Choose<is_floating<Stored<K>> && sizeof(Stored<K>) < 4, f32, Stored<K>>;
template <int K> constexpr bool is_absent = ABSENT >> K & 1;
template <int K> constexpr bool is_constant = CONSTANT >> K & 1;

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
    UNROLL for (int axis = 0; axis < AXES - 1; axis++) {
      // The GPU has no integer division, so a 32-bit index is divided by a multiplication that the host prepared.
      const map_axis &a = p.axis[axis];
      INDEX outer = sizeof(INDEX) == 4 ? (__umulhi(vector, a.multiplier) + vector) >> a.shift : vector / a.size;
      along[axis] = vector - outer * INDEX(a.size);
      vector = outer;
    }
    along[AXES - 1] = vector;
    along[0] *= N;
  }

  template <int K> TIDE_INLINE i64 offset(const map_params &p) const {
    i64 sum = WIDTH == 1 ? along[0] * p.operand[K].stride[0] : is_constant<K> ? 0 : along[0];
    UNROLL for (int axis = 1; axis < AXES; axis++) sum += along[axis] * p.operand[K].stride[axis];
    return sum;
  }
};

template <int K, int N>
TIDE_INLINE void load_inputs(Registers<OPERANDS - 1, N> &all, const map_params &p, const Coordinates<N> &at) {
  if constexpr (K < INPUTS) {
    if constexpr (!is_absent<K>)
      of<K>(all).loaded = fetch<Stored<K>, (is_constant<K> ? 1 : N)>(p.operand[K].data, at.template offset<K>(p));
    load_inputs<K + 1>(all, p, at);
  }
}

template <int K, int N> TIDE_INLINE void widen_inputs(Registers<OPERANDS - 1, N> &all) {
  if constexpr (K < INPUTS) {
    if constexpr (is_constant<K>) {
      UNROLL for (int i = 0; i < N; i++) of<K>(all).at[i] = convert<Wide<K>>(of<K>(all).loaded.at[0]);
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

// Maps up to COUNT vectors of N elements, from `first`, which is below `end`.
template <int COUNT, int N> TIDE_INLINE void map(const map_params &p, INDEX first, INDEX end) {
  Registers<OPERANDS - 1, N> registers[COUNT];
  Coordinates<N> coordinates[COUNT];
  // All loads are issued before any is used, so that their latencies overlap. A branch here would make each wait for
  // the last, so a vector past the end loads the first again.
  UNROLL for (int u = 0; u < COUNT; u++) {
    INDEX vector = first + u * p.range.unroll_step;
    coordinates[u].find(p, vector < end ? vector : first);
    load_inputs<0>(registers[u], p, coordinates[u]);
  }
  UNROLL for (int u = 0; u < COUNT; u++) {
    INDEX vector = first + u * p.range.unroll_step;
    if (u > 0 && vector >= end) return;
    Registers<OPERANDS - 1, N> &all = registers[u];
    widen_inputs<0>(all);
    UNROLL for (int i = 0; i < N; i++) {
      [[maybe_unused]] INDEX index = vector * N + i;
      BODY
    }
    store_outputs<INPUTS>(all, p, coordinates[u]);
  }
}

KERNEL(ENTRY, map_params, MAP_THREADS) {
  INDEX count = p.range.count, vectors = count / WIDTH, first = INDEX(blockIdx.x) * p.range.block_step + threadIdx.x;
  if (first < vectors) map<UNROLLED, WIDTH>(p, first, vectors);
  if constexpr (AXES == 1 && WIDTH > 1) {
    if (first < count % WIDTH) map<1, 1>(p, vectors * WIDTH + first, count);
  }
}
