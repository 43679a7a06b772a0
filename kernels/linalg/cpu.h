// The CPU's counterpart of tide_gpu_solver.
#ifndef TIDE_LINALG_CPU_H
#define TIDE_LINALG_CPU_H

#include "runtime/solver.h"

void tide_cpu_solver(const tide_solver_call *call);

#endif
