// OpenMP's idle threads spin by default, which makes the CPU back end crawl when other programs want the cores.
#include <stdlib.h>

// OpenMP reads its settings in a constructor of ordinary priority, which this one precedes.
__attribute__((constructor(101))) static void let_idle_threads_sleep(void) { setenv("OMP_WAIT_POLICY", "passive", 0); }
