#pragma once
#include "kernels/sequences/sequences.h"

#define DELTA_UNIT_EPS 1e-6 // added to a sum of squares
