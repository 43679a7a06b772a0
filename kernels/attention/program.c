#include "kernels/attention/program.h"

#include <stdlib.h>

#include "kernels/elementwise/elementwise.h"

enum { MAX_LINES = 256 + 2, OPERANDS = 4 };

typedef enum { BATCH, HEAD, QUERY, KEY, CONSTANT, SCORE, READ, FUNCTION } line_kind;
static const char *const kind_names[] = {"batch", "head", "query", "key", "constant", "score", "read", NULL};

typedef struct {
  line_kind kind;
  tide_dtype dtype;
  bool on_reals;
  double number; // a constant, or which tensor to read
  int operands[OPERANDS];
  const map_function *function;
} program_line;

// A line's results. Integers are held both ways.
typedef struct {
  double reals[MAP_CHUNK];
  int64_t integers[MAP_CHUNK];
} chunk;

struct attention_program {
  const attention_job *job;
  int count;
  program_line lines[MAX_LINES];
  double *buffers; // a chunk for each line, for each thread
};

static bool next_word_is(const char *text, const char *word) {
  return strcspn(text, " ") == strlen(word) && strncmp(text, word, strlen(word)) == 0;
}

// Gives the place of the next word among the names, or their count.
static int read_word(const char **text, const char *const *names) {
  int found = 0;
  while (names[found] && !next_word_is(*text, names[found])) found++;
  *text += strcspn(*text, " ");
  *text += **text == ' ';
  return found;
}

static double read_number(const char **text) { return strtod(*text, (char **)text); }

const attention_program *attention_read_program(const attention_job *job, const char *text) {
  if (!text) return NULL;
  attention_program *program = tide_scratch(sizeof *program);
  program->job = job;
  bool valid = true;
  for (program->count = 0; valid && *text; text += *text == '\n') {
    program_line line = {0};
    for (const map_function *const *function = map_functions; *function; function++)
      if (next_word_is(text, (*function)->name)) line.function = *function;
    line.kind = (line_kind)read_word(&text, kind_names);
    line.dtype = (tide_dtype)read_word(&text, tide_dtype_names);
    line.on_reals = read_number(&text) != 0;
    line.number = read_number(&text);
    valid = program->count < MAX_LINES && tide_dtype_names[line.dtype] && (line.kind != FUNCTION || line.function) &&
            (line.kind != READ || (line.number >= 0 && line.number < job->code.tensor_count));
    for (int i = 0; i < OPERANDS; i++) {
      double operand = read_number(&text);
      valid &= operand >= 0 && operand <= program->count;
      line.operands[i] = valid ? (int)operand : 0;
    }
    if (valid) program->lines[program->count++] = line;
  }
  if (!valid || program->count < 2) tide_fail("score and visible must be traced by tide.attention");
  program->buffers = tide_thread_buffers((int64_t)program->count * 2 * MAP_CHUNK);
  return program;
}

static void read_tensor(const attention_job *job, const program_line *line, const chunk *values, chunk *out,
                        const double *shown, int count) {
  const tide_tensor *x = &job->code.tensors[(int)line->number];
  for (int i = 0; i < count; i++) {
    int64_t offset = 0;
    for (int axis = 0; axis < x->rank; axis++) {
      int64_t index = values[line->operands[axis]].integers[i];
      if (index >= 0 && index < x->shape[axis])
        offset += index * x->stride[axis];
      else if (shown[i] != 0)
        tide_report(job->params.functions.bad_index, index, x->shape[axis]);
    }
    if (line->on_reals)
      out->reals[i] = tide_read(x, offset);
    else
      out->integers[i] = tide_read_integer(x, offset);
  }
}

static void apply(const program_line *line, const chunk *values, chunk *out, int count) {
  union {
    double reals[MAP_INPUTS][MAP_CHUNK];
    int64_t integers[MAP_INPUTS][MAP_CHUNK];
  } in;
  for (int i = 0; i < line->function->inputs; i++) {
    const chunk *from = &values[line->operands[i]];
    memcpy(in.reals[i], line->on_reals ? (const void *)from->reals : from->integers, (size_t)count * sizeof(double));
  }
  if (line->on_reals)
    line->function->on_reals(out->reals, in.reals, count, 0);
  else
    line->function->on_integers(out->integers, in.integers, count, 0);
}

// Rounds or wraps the results as their dtype does.
static void round_to_dtype(const program_line *line, chunk *out, int count) {
  if (line->on_reals && line->dtype == TIDE_F64) return;
  int64_t stored[MAP_CHUNK];
  if (line->on_reals)
    tide_store(stored, line->dtype, 1, out->reals, count);
  else
    tide_store_integers(stored, line->dtype, 1, out->integers, count);
  tide_load(out->reals, stored, line->dtype, 1, count);
  if (!tide_is_floating(line->dtype)) tide_load_integers(out->integers, stored, line->dtype, 1, count);
}

// Gives the last line's results.
static const chunk *run_chunk(const attention_program *program, const attention_row *row, int first, int count) {
  chunk *values = (chunk *)tide_my_buffer(program->buffers, (int64_t)program->count * 2 * MAP_CHUNK), *out = values;
  for (const program_line *line = program->lines; line < program->lines + program->count; line++, out++) {
    for (int i = 0; i < count && line->kind <= KEY; i++)
      out->integers[i] = (int[]){row->batch, row->head, row->query, first + i}[line->kind];
    for (int i = 0; i < count && line->kind == CONSTANT; i++)
      out->reals[i] = line->number, out->integers[i] = line->on_reals ? 0 : (int64_t)line->number;
    if (line->kind == SCORE) memcpy(out->reals, row->scores + first, (size_t)count * sizeof(double));
    if (line->kind == READ) read_tensor(program->job, line, values, out, row->shown + first, count);
    if (line->kind == FUNCTION) apply(line, values, out, count);
    round_to_dtype(line, out, count);
  }
  return out - 1;
}

void attention_run_visible(const attention_program *program, const attention_row *row) {
  for (int first = row->keys.first; program && first < row->keys.end; first += MAP_CHUNK) {
    int count = (int)tide_min(MAP_CHUNK, row->keys.end - first);
    memcpy(row->shown + first, run_chunk(program, row, first, count)->reals, (size_t)count * sizeof(double));
  }
}

void attention_run_score(const attention_program *program, const attention_row *row) {
  for (int first = row->keys.first; program && first < row->keys.end; first += MAP_CHUNK) {
    int count = (int)tide_min(MAP_CHUNK, row->keys.end - first);
    const chunk *slopes = run_chunk(program, row, first, count), *scores = slopes - 1;
    for (int i = 0; i < count; i++)
      row->scores[first + i] = scores->reals[i], row->slopes[first + i] *= slopes->reals[i];
  }
}
