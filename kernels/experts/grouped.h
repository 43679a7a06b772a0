#pragma once
#include "kernels/elementwise/copy.h"
#include "kernels/experts/params.h"

// A checked product, of which `p` lacks only the operands. Without a weight it is an outer product.
typedef struct {
  grouped_params p;
  tide_tensor left, right, weight, bias, out;
  tide_tensor offsets, left_picks, right_picks; // contiguous
} grouped_product;

void tide_grouped_cpu(grouped_product *g);
bool tide_grouped_hopper(grouped_product *g); // false if it does not apply
void tide_grouped_mma(grouped_product *g);
