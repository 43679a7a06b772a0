// Draws one class from a row of logits in each block, by the method in sample.c.
//
// Layout  The row's 16-byte vectors are dealt out to the threads in turn, and each thread deals its own to SLOTS slots.
//         The first pass finds every slot's largest logit. Later passes read only the slots that can matter.
// Top-k   The k-th largest of the threads' maxima is a floor for the k-th logit, and leaves few slots. Radix selection
//         among them finds that logit, and then the index of the last tie to keep.
// Draws   Each candidate arrives after an exponential wait at its weight's rate, and the first wins. One such race
//         picks a thread, and a second a class in its share.
// Sums have a fixed order and the only atomics count, so a key fixes the result. Classes past the end read as -inf.
#include "kernels/common/device.cuh"
#include "kernels/sample/params.h"
#include "kernels/sort/select.cuh"

constexpr int WIDTH = 16 / sizeof(T), SLOTS = 16, ROUND = THREADS * WIDTH;

// An unsigned number that orders as logits do, with only the bytes in which values of T can differ.
using Key = Choose<is_same<T, f64>, uint64_t, uint32_t>;
constexpr int KEY_BITS = is_same<T, f16> ? 24 : 8 * sizeof(T), UNUSED_BITS = 8 * sizeof(Key) - KEY_BITS;
constexpr Key SIGN = Key(1) << (KEY_BITS - 1), ALL_BITS = SIGN | (SIGN - 1);
union Bits {
  REAL logit;
  Key bits;
};

TIDE_INLINE Key key_of(REAL logit) {
  Key bits = Bits{logit == 0 ? REAL(0) : logit}.bits >> UNUSED_BITS;
  return bits ^ (bits & SIGN ? ALL_BITS : SIGN);
}

TIDE_INLINE REAL logit_of(Key key) {
  Bits both;
  both.bits = (key ^ (key & SIGN ? SIGN : ALL_BITS)) << UNUSED_BITS;
  return both.logit;
}

// Both keep a NaN.
TIDE_INLINE double larger(double a, double b) { return a > b || a != a ? a : b; }
TIDE_INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TIDE_INLINE double power_of_two(double x) { return exp2(x); }
TIDE_INLINE float power_of_two(float x) { return fast_exp2(x); }

// As across_team, but by shuffles at both levels, which is quicker for a large block.
template <class Item, class Combine> TIDE_INLINE Item across_block(Item value, Combine combine) {
  __shared__ Item of_warp[THREADS / WARP];
  Item values[] = {value};
  across_team<WARP>(values, combine);
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = values[0];
  __syncthreads();
  values[0] = of_warp[threadIdx.x % (THREADS / WARP)];
  across_team<THREADS / WARP>(values, combine);
  return values[0];
}

// The classes that outrank a place in the order.
struct Threshold {
  REAL logit;
  int index;
  TIDE_INLINE bool keeps(REAL other, int at) const { return other > logit || (other == logit && at < index); }
};

struct Row {
  const T *logits;
  int classes;
  REAL slot_largest[SLOTS];

  TIDE_INLINE Vector<T, WIDTH> vector_at(int first) const {
    if (first + WIDTH <= classes && uint64_t(logits) % 16 == 0) return fetch<T, WIDTH>(logits, first);
    REAL values[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) {
      values[i] = first + i < classes ? load_one<T, REAL>(logits, first + i) : -INFINITY;
    }
    return narrow<T>(values);
  }

  // Fills slot_largest, and gives the largest of this thread's share.
  TIDE_INLINE REAL find_maxima() {
    constexpr int BATCH = 4; // loads in flight
    REAL largest = -INFINITY;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) slot_largest[slot] = -INFINITY;
    for (int start = threadIdx.x * WIDTH; start < classes; start += SLOTS * ROUND) {
      UNROLL for (int slot = 0; slot < SLOTS; slot += BATCH) {
        if (start + slot * ROUND >= classes) continue;
        Vector<T, WIDTH> vectors[BATCH];
        UNROLL for (int k = 0; k < BATCH; k++) vectors[k] = vector_at(start + (slot + k) * ROUND);
        UNROLL for (int k = 0; k < BATCH; k++) {
          REAL values[WIDTH];
          widen(values, vectors[k]);
          UNROLL for (int i = 0; i < WIDTH; i++) slot_largest[slot + k] = larger(slot_largest[slot + k], values[i]);
        }
      }
    }
    UNROLL for (int slot = 0; slot < SLOTS; slot++) largest = larger(largest, slot_largest[slot]);
    return largest;
  }

  // Visits each logit of this thread's share that is at least `least`, and some others.
  template <class Visit> TIDE_INLINE void each(REAL least, Visit visit) const {
    unsigned slots = 0;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) slots |= unsigned(slot_largest[slot] >= least) << slot;
    for (; slots; slots &= slots - 1) { // a mask, as indexing slot_largest in a loop would put it in local memory
      for (int first = (__ffs(slots) - 1) * ROUND + threadIdx.x * WIDTH; first < classes; first += SLOTS * ROUND) {
        REAL values[WIDTH];
        widen(values, vector_at(first));
        UNROLL for (int i = 0; i < WIDTH; i++) visit(values[i], first + i);
      }
    }
  }
};

TIDE_INLINE Threshold top_k_threshold(const Row &row, int k, REAL own_largest) {
  REAL least = -INFINITY;
  if (k <= THREADS)
    least = logit_of(select_largest<Key>(k, KEY_BITS, [&](auto count) { count(key_of(own_largest)); }).key);
  auto last = select_largest<Key>(k, KEY_BITS, [&](auto count) {
    row.each(least, [&](REAL logit, int) {
      if (logit >= least) count(key_of(logit));
    });
  });
  least = logit_of(last.key);
  if (last.wanted == last.equal || least == -INFINITY) return {least, row.classes};
  auto tie = select_largest<Key>(last.wanted, 32 - __clz(row.classes), [&](auto count) {
    row.each(least, [&](REAL logit, int at) {
      if (logit == least) count(row.classes - at);
    });
  });
  return {least, row.classes - int(tie.key) + 1};
}

// An item's place in a race: higher for an earlier arrival, 0 for no weight, and with the item in its low half.
TIDE_INLINE uint64_t race_score(const sample_stream &stream, int draw, int item, REAL weight) {
  if (!(weight > 0)) return 0;
  float wait = -log1pf((sample_bits(stream, draw, item).word[0] + 0.5F) * -0x1p-32F);
  return uint64_t(__float_as_uint(__fdividef(weight, wait)) + 1) << 32 | uint32_t(item);
}

TIDE_INLINE int winner(uint64_t place) {
  return int(uint32_t(across_block(place, [](uint64_t a, uint64_t b) { return a > b ? a : b; })));
}

KERNEL(sample, sample_params, THREADS, 1) {
  if (p.wanted && !p.wanted[blockIdx.x]) {
    if (threadIdx.x == 0) sample_finish(&p, blockIdx.x, 0);
    return;
  }
  const sample_stream stream = sample_stream_of(&p, blockIdx.x);
  Row row = {static_cast<const T *>(p.logits.data) + blockIdx.x * p.logits.stride[0], p.classes};
  REAL own_largest = row.find_maxima(),
       largest = across_block(own_largest, [](REAL a, REAL b) { return larger(a, b); });
  if (!(largest > -INFINITY && largest < INFINITY)) {
    if (threadIdx.x == 0) tide_report(p.fault, blockIdx.x + 1, p.rows), sample_finish(&p, blockIdx.x, 0);
    return;
  }
  Threshold threshold = p.top_k < p.classes ? top_k_threshold(row, p.top_k, own_largest) : Threshold{-INFINITY, 0};
  REAL scale = p.scale, min_p = p.min_p, allowed = 0;
  auto weight = [&](REAL logit, int at) {
    return threshold.keeps(logit, at) ? power_of_two(scale * (logit - largest)) : 0;
  };
  auto drawn = [&](REAL whole) { return whole >= min_p ? whole : 0; };
  for (int draw = 0;; draw += 2) {
    REAL own = 0, own_drawn = 0;
    row.each(threshold.logit, [&](REAL logit, int at) {
      REAL whole = weight(logit, at);
      own += whole, own_drawn += drawn(whole);
    });
    if (p.top_p < 1) {
      REAL total = across_block(own, [](REAL a, REAL b) { return a + b; });
      if (draw == 0)
        allowed = p.top_p * total;
      else if (total <= allowed)
        break;
    }
    int owner = winner(race_score(stream, draw, threadIdx.x, own_drawn));
    uint64_t place = 0;
    for (i64 at = threadIdx.x / WIDTH * ROUND + owner * WIDTH + threadIdx.x % WIDTH; at < p.classes;
         at += THREADS / WIDTH * ROUND)
      place = max(place, race_score(stream, draw + 1, at, drawn(weight(load_one<T, REAL>(row.logits, at), at))));
    int chosen = winner(place);
    threshold = {load_one<T, REAL>(row.logits, chosen), chosen};
    if (p.top_p >= 1) break;
  }
  if (threadIdx.x == 0) sample_finish(&p, blockIdx.x, threshold.index);
}
