// What is common to both devices: faults, reading values, and the rules inside a captured function.
#pragma once
#include "runtime/fault.h"
#include "runtime/tide.h"

tide_fault_site tide_fault_site_for(tide_device device, const char *format);
void tide_raise_fault(tide_device device); // if there is one

// A captured function is running: its Lua, or its plan.
extern bool tide_inside_capture;
// GPU tensors may have addresses with no memory behind them, so nothing may be launched or copied.
extern bool tide_dry_run;
extern int64_t tide_gpu_uses; // counts the GPU tensors given to ops
void tide_check_readable(void);
void tide_note_use(const tide_tensor *x, const char *argument, bool written);

// For memory that other libraries share. Each starts the GPU.
int tide_gpu_ordinal(void);
void tide_gpu_wait_for_all(void); // for their streams too

void *tide_open_library(const char *file, const char *remedy);
void *tide_find_symbol(void *library, const char *name);
