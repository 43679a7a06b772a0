#ifndef TIDE_DELAY_PARAMS_H
#define TIDE_DELAY_PARAMS_H

#include "kernels/common/shared.h"

typedef struct {
  int64_t nanoseconds;
} delay_params;

#endif
