// What the host and the kernels of Hopper's backward share.
#pragma once
#include "kernels/attention/params.h"
#include "kernels/common/tile_map.h"

// A step's dq is added to f32 sums, or is whole and can be stored if the keys are one tile, or is left to its own pass.
enum { DQ_SUMMED, DQ_STORED, DQ_LEFT };
enum { DQ_PASS_QUERIES = 128, DQ_PASS_KEYS = 64 };
enum { BACKWARD_SLICE = 32, BACKWARD_ROW_WARPS = 8 }; // heads are padded to whole slices

#define BACKWARD_TERMS_FLOATS(queries) (4 * (queries) + 4) // in a TileTerms

// One tile of one head, and its walk over the other side: `steps_a_head` steps for each head of queries.
typedef struct {
  alignas(16) attention_sequence s;
  int first, kv_head;
  int start, steps_a_head; // with VISIBLE, `start` is where the tile's step list is
  attention_range inner;   // the columns that all its rows reach
  // A tile of keys may be cut into pieces. This one has `steps` steps, or none if there is nothing to do, from step
  // `from` of a walk that begins at `head`. The heads go in bands: all of one band take each tile of queries in turn.
  int pieces, steps, from, head;
  int band, descends;
  unsigned partner; // the entry that the same block takes next, or 0
} backward_work;

// A unit is one KV head of one batch entry, or of all packed sequences. The list of work takes the units a section at
// a time, so that their queries stay in cache, and within a section the longest tiles first. The first `whole` tiles
// have one entry each. The others have `splits`, of which they use as many as leave `least_steps` to each.
//
// If `paired`, a block takes tile i of a causal unit from its last query down, then tile i from the end from its first
// query up. All pairs are as long, so blocks start together, and all of a unit are at one of two places in its queries.
typedef struct {
  unsigned units, tiles_a_unit, units_a_section, last_section; // the first unit of the last
  unsigned whole, splits, least_steps, entries;
  unsigned paired; // a unit with an odd number of tiles then lists one more
} backward_schedule;

typedef struct {
  tile_map q, k, v, grad;
  attention_params attention;
  backward_schedule schedule;
  backward_work *work;
  unsigned *drawn; // entries or pairs, past the first of each block
  float *pieces;   // the sums of dk and dv, for each entry past the whole tiles
  // These are kept by tile of queries, [H,query_tiles,...], numbered as find_tile has them.
  unsigned query_tiles;
  void *terms;
  float *dq_sums;
} backward_params;
