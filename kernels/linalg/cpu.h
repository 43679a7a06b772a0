// The CPU's counterpart of tide_gpu_solver.
#pragma once
#include "runtime/solver.h"

void tide_cpu_solver(const tide_solver_call *call);
