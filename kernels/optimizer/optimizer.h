#pragma once
#include "kernels/common/host.h"
#include "kernels/optimizer/params.h"

void tide_sweep_cpu(int rule, tide_dtype dtype, const sweep_params *p);
