// Gather and scatter of many single elements in each row of a table. At random places in device memory, each would cost
// a whole sector of the cache. So a block brings its row into shared memory, in vectors of WIDTH, and device memory is
// read and written only in order. A scatter adds with atomics, in any order.
#include "kernels/index/entries.cuh"

// Calls visit(entry, id, value) for each entry of this block's row; `value` is the list's, if READS.
template <bool READS, class Visit> TIDE_INLINE void each_entry(const index_params &p, Visit visit) {
  Position row = {blockIdx.x};
#pragma unroll 1
  for (COUNTER first = threadIdx.x; first < COUNTER(p.count); first += UNROLLED * THREADS) {
    i64 id[UNROLLED];
    TABLE value[UNROLLED] = {};
    UNROLL for (int u = 0; u < UNROLLED; u++) {
      COUNTER entry = min(first + u * THREADS, COUNTER(p.count - 1));
      id[u] = index_at(p, row, entry);
      if (READS) value[u] = load_one<LISTED, TABLE>(p.listed.data, offset_in(p.listed, row, entry));
    }
    UNROLL for (int u = 0; u < UNROLLED; u++) {
      if (first + u * THREADS >= COUNTER(p.count)) return;
      if (!in_range(p, id[u])) tide_report(p.fault, id[u], p.limit);
      visit(first + u * THREADS, id[u], value[u]);
    }
  }
}

using Piece = Vector<TABLE, WIDTH>; // of a staged row

TIDE_INLINE Piece *row_of_block(const index_params &p) {
  return reinterpret_cast<Piece *>(static_cast<TABLE *>(p.table.data) + blockIdx.x * p.table.stride[0]);
}

TIDE_INLINE TABLE *staged_row(const index_params &p) {
  extern __shared__ Piece staged[];
  Piece loaded[UNROLLED];
#pragma unroll 1
  for (int first = threadIdx.x, pieces = int(p.limit) / WIDTH; first < pieces; first += UNROLLED * THREADS) {
    UNROLL for (int u = 0; u < UNROLLED; u++) loaded[u] = row_of_block(p)[min(first + u * THREADS, pieces - 1)];
    UNROLL for (int u = 0; u < UNROLLED; u++) {
      if (first + u * THREADS < pieces) staged[first + u * THREADS] = loaded[u];
    }
  }
  __syncthreads();
  return reinterpret_cast<TABLE *>(staged);
}

KERNEL(gather_staged, index_params, THREADS, 3) {
  const TABLE *staged = staged_row(p);
  each_entry<false>(p, [&](COUNTER entry, i64 id, TABLE) {
    store_one<LISTED>(p.listed.data, offset_in(p.listed, {blockIdx.x}, entry), in_range(p, id) ? staged[id] : TABLE{});
  });
}

KERNEL(scatter_staged, index_params, THREADS, 3) {
  TABLE *staged = staged_row(p);
  each_entry<true>(p, [&](COUNTER, i64 id, TABLE value) {
    TABLE values[] = {value};
    if (in_range(p, id)) put(staged + id, values);
  });
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < int(p.limit) / WIDTH; i += THREADS)
    row_of_block(p)[i] = reinterpret_cast<Piece *>(staged)[i];
}
