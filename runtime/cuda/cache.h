// What `tide doctor` asks of the kernel cache.
#pragma once
const char *tide_cache_folder(void);
const char *tide_cache_problem(void); // tries a write: NULL, or what is wrong and how to fix it
