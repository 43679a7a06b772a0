// Copies, and the layouts that may need one. With host.h, this is what the host side of most ops includes.
#pragma once
#include "kernels/common/host.h"

void tide_copy(const tide_tensor *to, const tide_tensor *from); // broadcasts and converts, on one device
void tide_fill(const tide_tensor *x, double value);
tide_tensor tide_zeros(tide_device device, tide_dtype dtype, int rank, const int64_t *shape);
tide_tensor tide_clone(const tide_tensor *x, tide_dtype dtype); // contiguous
// These give x itself or a view of it where they can, and else a copy.
tide_tensor tide_contiguous(const tide_tensor *x);
tide_tensor tide_cast(const tide_tensor *x, tide_dtype dtype);
tide_tensor tide_reshape(const tide_tensor *x, int rank, const int64_t *shape);
tide_tensor tide_around(const tide_tensor *x, int axis); // [before,axis,after]
tide_tensor tide_rows(const tide_tensor *x);             // [everything else,last], with dense rows
