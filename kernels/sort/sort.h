// Sorting, for other ops.
#pragma once
#include "kernels/common/host.h"

// Gives x in ascending order along an axis, and the i64 index that each value had. Equal values keep their order.
void tide_sort(const tide_tensor *x, int axis, tide_tensor results[2]);
