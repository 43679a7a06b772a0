// Source files built into the binary by scripts/embed. Each list ends with a NULL path, and each text with a NUL.
#pragma once

typedef struct {
  const char *path, *text;
} tide_embedded;

extern const tide_embedded tide_kernel_sources[], tide_lua_sources[];
