#ifndef TIDE_MATMUL_H
#define TIDE_MATMUL_H

#include "kernels/common/host.h"

void tide_cpu_gemm(const tide_gemm *gemm); // f32 or f64, with no bias

#endif
