// `score` and `visible` on the CPU: a list of elementwise operations, each run over a chunk of one query's keys.
#pragma once
#include "kernels/attention/attention.h"

typedef struct attention_program attention_program;

// One query's keys. The arrays have a place for every key of the sequence.
typedef struct {
  int batch, head, query;
  attention_range keys;
  double *shown; // 0 for a key that is hidden
  double *scores, *slopes;
} attention_row;

// Reads what lua/tide/trace/attention_code.lua writes, and gives NULL for no text.
const attention_program *attention_read_program(const attention_job *job, const char *text);
void attention_run_visible(const attention_program *program, const attention_row *row); // clears `shown`
void attention_run_score(const attention_program *program, const attention_row *row);   // multiplies `slopes`
