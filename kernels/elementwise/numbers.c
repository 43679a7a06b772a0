// The numbers that generated code takes as parameters.
#include <stdlib.h>

#include "kernels/elementwise/elementwise.h"

int tide_read_numbers(map_number numbers[MAP_MAX_NUMBERS], const char *text) {
  int count = 0;
  for (char *end = NULL; *text; text = end + 1) {
    int dtype = *text - '0';
    double value = strtod(text + 1, &end);
    if (*end != ' ' || count == MAP_MAX_NUMBERS) tide_fail("the numbers are malformed, or too many");
    numbers[count++] = map_number_as((tide_dtype)dtype, value);
  }
  return count;
}
