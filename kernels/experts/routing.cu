// The steps before and after the sort of choices by expert, with a thread for each choice.
#include "kernels/common/device.cuh"
#include "kernels/experts/routing.h"

KERNEL(expert_keys, routing_params, 256) {
  i64 choice = global_thread();
  if (choice < p.choices) store_one<KEY>(p.keys, choice, key_of(&p, load_one<ID, i64>(p.ids, choice)));
}

KERNEL(place_rows, routing_params, 256) {
  i64 row = global_thread();
  if (row > p.choices) return;
  place_row(&p, int(row), row > 0 ? load_one<KEY, int>(p.keys, row - 1) : -1,
            row < p.choices ? load_one<KEY, int>(p.keys, row) : p.experts);
}
