// The ops that give each choice of an expert a row, and that bring those rows back to their tokens.
#include "kernels/experts/routing.h"

#include "kernels/elementwise/copy.h"
#include "kernels/sort/sort.h"

enum { MOST_CHOICES = 1 << 30, MOST_EXPERTS = 1 << 20 };

typedef struct {
  const tide_tensor *chosen, *rows, *places;
  int64_t experts;
} routing_args;

// Sorts the choices [T,top] by expert, and in order within each. Gives the experts' offsets, each row's token, each
// choice's row, and each row's choice. The rows of bad ids lie past the last offset.
static void experts_forward_route(const routing_args *a, tide_tensor *results) {
  tide_check_ids(a->chosen, "chosen");
  int64_t choices = tide_count(a->chosen);
  if (a->chosen->rank != 2 || choices > MOST_CHOICES)
    tide_fail("chosen must be [tokens,top], with at most 2^30 in all, got %s", TIDE_SHAPE_TEXT(a->chosen));
  if (a->experts < 1 || a->experts > MOST_EXPERTS) tide_fail("there must be from 1 to 2^20 experts");
  tide_device device = a->chosen->device;
  tide_tensor ids = tide_contiguous(a->chosen), sorted[2] = {0};
  tide_tensor keys = tide_empty(device, a->experts <= UINT8_MAX ? TIDE_U8 : TIDE_I32, 1, &choices); // a pass a byte
  results[0] = tide_empty(device, TIDE_I32, TIDE_SHAPE(a->experts + 1));
  results[1] = tide_empty_like(&keys, TIDE_I32), results[2] = tide_empty_like(&ids, TIDE_I32);
  routing_params p = {ids.data, keys.data, .choices = (int)choices, (int)ids.shape[1], (int)a->experts};
  p.offsets = (int32_t *)results[0].data, p.tokens = (int32_t *)results[1].data, p.places = (int32_t *)results[2].data;
  p.bad_id = tide_fault_site_for(device, "chosen holds %lld, out of range for %lld experts, which count from 0");
  tide_kernel kernel = {"kernels/experts/routing.cu",
                        "expert_keys",
                        {TIDE_TYPE("ID", ids.dtype), TIDE_TYPE("KEY", keys.dtype)},
                        .blocks = choices / TIDE_THREADS + 1,
                        .threads = TIDE_THREADS};
  if (device == TIDE_CUDA) tide_launch(&kernel, &p);
  for (int64_t i = 0; device == TIDE_CPU && i < choices; i++)
    tide_write(&keys, i, key_of(&p, tide_read_integer(&ids, i)));

  tide_sort(&keys, 0, sorted);
  p.keys = sorted[0].data, p.order = (const int64_t *)(results[3] = sorted[1]).data;
  kernel.entry = "place_rows";
  if (device == TIDE_CUDA) tide_launch(&kernel, &p);
  for (int row = 0; device == TIDE_CPU && row <= choices; row++)
    place_row(&p, row, row > 0 ? (int)tide_read_integer(sorted, row - 1) : -1,
              row < choices ? (int)tide_read_integer(sorted, row) : p.experts);
}
TIDE_OP(experts_forward_route, routing_args, TIDE_ARG(chosen), TIDE_ARG(experts))

static void combine_cpu(const combine_params *p, const tide_tensor *rows, const tide_tensor *out) {
  double *buffers = tide_thread_buffers(2 * p->width);
#pragma omp parallel for if (tide_count(rows) >= TIDE_PARALLEL_WORK)
  for (int64_t token = 0; token < p->tokens; token++) {
    double *sums = tide_my_buffer(buffers, 2 * p->width), *values = sums + p->width;
    memset(sums, 0, (size_t)p->width * sizeof *sums);
    for (int k = 0; k < p->top; k++) {
      int place = p->places[token * p->top + k];
      if (place < 0 || place >= p->count) {
        tide_report(p->bad_place, place, p->count);
        continue;
      }
      tide_load_row(values, rows, place);
      for (int64_t i = 0; i < p->width; i++) sums[i] += values[i];
    }
    tide_store_row(out, token, sums);
  }
}

// For each token, the sum of the rows [T top,width] that its places [T,top] name.
static void experts_combine(const routing_args *a, tide_tensor *results) {
  tide_check_floating(a->rows, "rows");
  tide_check_dtype(a->places, "places", TIDE_I32);
  if (a->rows->rank != 2 || a->places->rank != 2 || tide_count(a->places) != a->rows->shape[0] ||
      a->rows->shape[0] > MOST_CHOICES)
    tide_fail("rows %s and places %s must be [tokens*top,width] and [tokens,top]", TIDE_SHAPE_TEXT(a->rows),
              TIDE_SHAPE_TEXT(a->places));
  tide_tensor rows = tide_contiguous(a->rows), places = tide_contiguous(a->places);
  if (rows.dtype == TIDE_F64 && rows.device == TIDE_CUDA) tide_fail("rows is f64, for which the GPU has no kernel");
  tide_tensor out = results[0] = tide_empty(rows.device, rows.dtype, TIDE_SHAPE(places.shape[0], rows.shape[1]));
  if (tide_count(&out) == 0) return;
  combine_params p = {rows.data,
                      (int32_t *)places.data,
                      out.data,
                      out.shape[0],
                      out.shape[1],
                      rows.shape[0],
                      (int)places.shape[1],
                      tide_fault_site_for(rows.device, "places holds %lld, out of range for %lld rows")};
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(rows.dtype);
  width = tide_moves_in_vectors(&rows, width) ? width : 1;
  tide_kernel kernel = {"kernels/experts/combine.cu",
                        "combine_rows",
                        {TIDE_TYPE("T", rows.dtype), TIDE_INT("WIDTH", width)},
                        .blocks = tide_ceil_div(tide_count(&out) / width, TIDE_THREADS),
                        .threads = TIDE_THREADS,
                        .tuned = true};
  rows.device == TIDE_CUDA ? tide_launch(&kernel, &p) : combine_cpu(&p, &rows, &out);
}
TIDE_OP(experts_combine, routing_args, TIDE_ARG(rows), TIDE_ARG(places))
