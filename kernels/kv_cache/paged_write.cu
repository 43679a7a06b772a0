// Writes a chunk's keys and values into pages. With PAIRS above 0 it first turns the keys as rotary.cu does, and q too,
// which saves a step of decoding a launch in each layer.
//
// A thread owns one vector of one head of k, v or q. To turn it, it also reads the vector in the head's other half.
#include "kernels/kv_cache/paged_write.h"
#include "kernels/rotary/turn.cuh"

constexpr int VECTORS = D / WIDTH, ALL_HEADS = 2 * HEADS + Q_HEADS;

TIDE_INLINE i64 offset_in(const tide_heads &x, i64 entry, i64 row, int head, int column) {
  return entry * x.stride[0] + row * x.stride[1] + head * x.stride[2] + column * (WIDTH > 1 ? 1 : x.stride[3]);
}

KERNEL(paged_write, paged_write_params, PAGED_WRITE_THREADS) {
  i64 index = global_thread(), number = index / (VECTORS * ALL_HEADS);
  if (number >= p.tokens) return;
  int batch = unsigned(number) / p.chunk.rows, row = unsigned(number) % p.chunk.rows;
  int column = index % VECTORS * WIDTH, head = index / VECTORS % ALL_HEADS;
  bool is_key = head < HEADS, is_query = head >= 2 * HEADS;
  const tide_heads from = is_key ? p.from[0] : is_query ? p.from[2] : p.from[1];
  const tide_heads to = is_key ? p.to[0] : is_query ? p.to[2] : p.to[1];
  head = is_query ? head - 2 * HEADS : head % HEADS;

  bool turns = (is_key || is_query) && column < 2 * PAIRS, is_first = column < PAIRS;
  int pair = is_first ? column : column - PAIRS;
  Vector<T, WIDTH> own = fetch<T, WIDTH>(from.data, offset_in(from, batch, row, head, column)), other = own;
  if (turns) other = fetch<T, WIDTH>(from.data, offset_in(from, batch, row, head, is_first ? column + PAIRS : pair));
  double frequencies[WIDTH];
  UNROLL for (int i = 0; i < WIDTH; i++) frequencies[i] = turns ? p.frequencies[pair + i] : 0;
  paged_token token = paged_token_at(&p, batch, row);
  if (!is_query && !token.enters) return;
  if (!is_query) batch = tide_page_of(&p.pages, token.sequence, token.position, PAGE), row = token.position % PAGE;

  REAL values[WIDTH], others[WIDTH];
  widen(values, own), widen(others, other);
  UNROLL for (int i = 0; i < WIDTH && turns; i++) values[i] =
      Turn<REAL>(token.position, frequencies[i]).of(values[i], others[i], is_first);
  store<T>(to.data, offset_in(to, batch, row, head, column), values);
}
