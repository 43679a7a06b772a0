// For a build that found no cuSOLVER headers.
#include "runtime/solver.h"

void tide_gpu_solver(const tide_solver_call *call) {
  (void)call;
  tide_fail("this tide was built without cuSOLVER; install it and run scripts/setup again, or use the CPU");
}
