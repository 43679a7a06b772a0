// Rotary embedding: turns the first PAIRS pairs of the first TURNED_HEADS by position * frequency, and copies the rest.
//
// Tile    A block owns TOKENS tokens of one batch entry, with all their HEADS. It puts each token's cosines and sines
//         in shared memory once, while its first loads are in flight.
// Pieces  A piece is the fewest vectors of WIDTH elements that hold whole pairs: one if INTERLEAVED, or else one from
//         each half. With WIDTH 1 it is one pair, and the columns may have any stride.
// Angles  They are reduced to half a turn either way in f64, so they lose nothing at large positions.
#include "kernels/rotary/params.h"
#include "kernels/rotary/turn.cuh"

constexpr int PIECE_VECTORS = INTERLEAVED && WIDTH > 1 ? 1 : 2, PIECE_PAIRS = PIECE_VECTORS * WIDTH / 2;
constexpr int THREAD_PIECES = ROTARY_THREAD_VECTORS / PIECE_VECTORS;
static_assert(PAIRS % PIECE_PAIRS == 0 && D % WIDTH == 0 && TOKENS * PAIRS <= ROTARY_MAX_ANGLES);

using Index = Choose<(i64(TOKENS) * HEADS * D < (1 << 30)), int, i64>; // within a tile

struct Tile {
  i64 batch, first;
  int tokens;
};

struct Place {
  Index token, head, part;
};

struct Angles {
  alignas(16) REAL cosines[TOKENS * PAIRS];
  alignas(16) REAL sines[TOKENS * PAIRS];
};

TIDE_INLINE Tile tile_of_block(const rotary_params &p) {
  unsigned tiles = unsigned(tide_ceil_div(p.length, TOKENS));
  i64 first = i64(blockIdx.x % tiles) * TOKENS;
  return {blockIdx.x / tiles, first, int(tide_min(TOKENS, p.length - first))};
}

// Counts through a tile whose heads have PARTS parts each.
template <Index PARTS> TIDE_INLINE Place place_of(Index index) {
  return {index / PARTS / HEADS, index / PARTS % HEADS, index % PARTS};
}

TIDE_INLINE i64 x_offset(const rotary_params &p, Tile tile, Place at, i64 column) {
  return tile.batch * p.x.stride[0] + (tile.first + at.token) * p.x.stride[1] + at.head * p.x.stride[2] +
         column * (WIDTH > 1 ? 1 : p.x.stride[3]);
}

TIDE_INLINE i64 out_offset(const rotary_params &p, Tile tile, Place at, i64 column) {
  return (tile.batch * p.length + tile.first) * HEADS * D + (at.token * HEADS + at.head) * D + column;
}

TIDE_INLINE int column_of(int piece, int vector) {
  return INTERLEAVED ? (piece * PIECE_VECTORS + vector) * WIDTH : piece * WIDTH + vector * PAIRS;
}

TIDE_INLINE i64 position_of(const rotary_params &p, i64 batch, i64 token) {
  i64 start = p.starts.data ? load_one<i32, i64>(p.starts.data, batch * p.starts.stride[0]) : p.start;
  i64 offset = batch * p.positions.stride[0] + token * p.positions.stride[1];
  return start + (p.positions.data ? load_one<POSITION, i64>(p.positions.data, offset) : token);
}

// A thread keeps to a pair for as long as it can, since a frequency costs more than an angle.
TIDE_INLINE void fill_angles(Angles &angles, const rotary_params &p, Tile tile) {
  constexpr int ACROSS = PAIRS < ROTARY_THREADS ? PAIRS : ROTARY_THREADS, DOWN = ROTARY_THREADS / ACROSS;
  int first_token = threadIdx.x / ACROSS;
  if (first_token >= DOWN || first_token >= tile.tokens) return;
  for (int pair = threadIdx.x % ACROSS; pair < PAIRS; pair += ACROSS) {
    double frequency = p.frequencies.data ? load_one<FREQUENCY, f64>(p.frequencies.data, pair * p.frequencies.stride[0])
                                          : exp2(pair * p.log2_ratio);
    frequency *= p.direction;
#pragma unroll 1
    for (int token = first_token; token < tile.tokens; token += DOWN) {
      Turn<REAL> turn(position_of(p, tile.batch, tile.first + token), frequency);
      angles.cosines[token * PAIRS + pair] = turn.cosine, angles.sines[token * PAIRS + pair] = turn.sine;
    }
  }
}

TIDE_INLINE void turn_piece(const rotary_params &p, Tile tile, Place at, const Angles &angles,
                            const Vector<T, WIDTH> (&piece)[PIECE_VECTORS]) {
  REAL values[PIECE_VECTORS][WIDTH], cosines[PIECE_PAIRS], sines[PIECE_PAIRS];
  UNROLL for (int v = 0; v < PIECE_VECTORS; v++) widen(values[v], piece[v]);
  load<REAL>(cosines, angles.cosines, at.token * PAIRS + at.part * PIECE_PAIRS);
  load<REAL>(sines, angles.sines, at.token * PAIRS + at.part * PIECE_PAIRS);
  UNROLL for (int i = 0; i < PIECE_PAIRS; i++) {
    if (TURNED_HEADS < HEADS && at.head >= TURNED_HEADS) continue;
    REAL &first = values[0][PIECE_VECTORS == 1 ? 2 * i : i];
    REAL &second = values[PIECE_VECTORS - 1][PIECE_VECTORS == 1 ? 2 * i + 1 : i];
    REAL turned = first * cosines[i] - second * sines[i];
    second = first * sines[i] + second * cosines[i];
    first = turned;
  }
  UNROLL for (int v = 0; v < PIECE_VECTORS; v++) {
    store<T>(p.out, out_offset(p, tile, at, column_of(at.part, v)), values[v]);
  }
}

// Vectors in a head that are not turned.
template <Index VECTORS> TIDE_INLINE void pass_through(const rotary_params &p, Tile tile) {
  if constexpr (VECTORS > 0) {
    for (Index index = threadIdx.x; index < Index(tile.tokens) * HEADS * VECTORS; index += ROTARY_THREADS) {
      Place at = place_of<VECTORS>(index);
      i64 column = 2 * PAIRS + at.part * WIDTH;
      T values[WIDTH];
      load<T>(values, p.x.data, x_offset(p, tile, at, column));
      store<T>(p.out, out_offset(p, tile, at, column), values);
    }
  }
}

KERNEL(rotary, rotary_params, ROTARY_THREADS) {
  constexpr int HEAD_PIECES = PAIRS / PIECE_PAIRS;
  __shared__ Angles angles;
  Tile tile = tile_of_block(p);
  Index count = Index(tile.tokens) * HEADS * HEAD_PIECES;
  for (Index done = 0; done < count; done += THREAD_PIECES * ROTARY_THREADS) {
    Vector<T, WIDTH> pieces[THREAD_PIECES][PIECE_VECTORS];
    Index mine = done + threadIdx.x;
    UNROLL for (int i = 0; i < THREAD_PIECES; i++) {
      Place at = place_of<HEAD_PIECES>(min(mine + i * ROTARY_THREADS, count - 1));
      UNROLL for (int v = 0; v < PIECE_VECTORS; v++) {
        pieces[i][v] = fetch<T, WIDTH>(p.x.data, x_offset(p, tile, at, column_of(at.part, v)));
      }
    }
    if (done == 0) {
      fill_angles(angles, p, tile);
      __syncthreads();
    }
    UNROLL for (int i = 0; i < THREAD_PIECES; i++) {
      Index index = mine + i * ROTARY_THREADS;
      if (index < count) turn_piece(p, tile, place_of<HEAD_PIECES>(index), angles, pieces[i]);
    }
  }
  pass_through<(D - 2 * PAIRS) / WIDTH>(p, tile);
}
