// What `tide doctor` asks of the kernel cache.
#ifndef TIDE_CACHE_H
#define TIDE_CACHE_H

const char *tide_cache_folder(void);
const char *tide_cache_problem(void); // tries a write: NULL, or what is wrong and how to fix it

#endif
