// Launches and times the kernels that tide.kernel writes. Their one parameter is a list of 8-byte words.
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"
#include "lua/binding/binding.h"
#include "runtime/plan.h"

enum { MAX_WORDS = 256, TRIALS = 8 };

typedef struct {
  tide_tensors read, written;
  const char *name, *text, *entry;
  tide_kernel kernel;
  const tide_tensor *tensors[2][MAX_WORDS];
  int written_word[MAX_WORDS];
  map_number words[MAX_WORDS];
  double seconds;
} launch;

// (name, text, entry, blocks, threads, shared bytes, kinds, values). Each letter of `kinds` describes a value: a tensor
// that is read (r) or written (w), or a number as f32 (f), f64 (d) or any integer (i).
static void read_launch(lua_State *lua, launch *l) {
  l->name = luaL_checkstring(lua, 1), l->text = luaL_checkstring(lua, 2), l->entry = luaL_checkstring(lua, 3);
  l->kernel = (tide_kernel){.blocks = luaL_checkinteger(lua, 4),
                            .threads = (int)luaL_checkinteger(lua, 5),
                            .shared_bytes = (int)luaL_checkinteger(lua, 6),
                            .may_not_compile = true};
  const char *kinds = luaL_checkstring(lua, 7);
  luaL_checktype(lua, 8, LUA_TTABLE);
  if (strlen(kinds) > MAX_WORDS) tide_raise(lua, "%s: it has over %d arguments, sizes and strides", l->name, MAX_WORDS);
  l->read = (tide_tensors){0, l->tensors[0]}, l->written = (tide_tensors){0, l->tensors[1]};
  for (int i = 0; kinds[i]; i++, lua_pop(lua, 1)) {
    lua_rawgeti(lua, 8, i + 1);
    if (kinds[i] != 'r' && kinds[i] != 'w') {
      tide_dtype dtype = kinds[i] == 'f' ? TIDE_F32 : kinds[i] == 'd' ? TIDE_F64 : TIDE_I64;
      l->words[i] = map_number_as(dtype, lua_tonumber(lua, -1));
      continue;
    }
    const tide_tensor *x = tide_check_tensor(lua, -1, l->name);
    tide_tensors *list = kinds[i] == 'w' ? &l->written : &l->read;
    if (kinds[i] == 'w') l->written_word[list->count] = i;
    list->at[list->count++] = x;
    l->words[i].as_i64 = (intptr_t)x->data;
  }
}

static tide_kernel kernel_of(const launch *l) {
  tide_kernel kernel = l->kernel;
  kernel.source = tide_intern(l->text), kernel.entry = tide_intern(l->entry);
  return kernel;
}

static void run_launch(const void *args, __attribute__((unused)) tide_tensor *results) {
  const launch *l = args;
  tide_kernel kernel = kernel_of(l);
  if (!l->written.count) tide_trace_log.may_fault = true; // it can only be there to print or check, so a plan keeps it
  tide_launch(&kernel, l->words);
}

TIDE_NATIVE(launch_source) {
  static const tide_parameter parameters[] = {{"an input", TIDE_TENSORS, offsetof(launch, read)},
                                              {"an output", TIDE_TENSORS, offsetof(launch, written), .written = true},
                                              {0}};
  launch l;
  read_launch(lua, &l);
  tide_tensor results[TIDE_MAX_RESULTS] = {0};
  tide_caller = lua;
  const char *name = tide_intern(l.name),
             *failure = tide_call(&(tide_op){name, name, run_launch, parameters}, &l, results);
  if (failure) tide_raise(lua, "%s", failure);
  return 0;
}

// Each trial writes to fresh copies, so it starts from the values that the real launch will see.
static void run_trials(void *data) {
  launch *l = data;
  tide_kernel kernel = kernel_of(l);
  tide_tensor *spans = tide_scratch(2 * (size_t)l->written.count * sizeof *spans), *copies = spans + l->written.count;
  for (int k = 0; k < l->written.count; k++) {
    const tide_tensor *x = l->written.at[k];
    int64_t lead = (int64_t)((uintptr_t)x->data % TIDE_VECTOR_BYTES) / tide_dtype_size(x->dtype); // keeps the alignment
    spans[k] = (tide_tensor){x->storage, x->data, x->dtype, x->device, 1, {tide_span(x)}, {1}};
    copies[k] = spans[k]; // but in memory of the pool, as no plan has room for it
    copies[k].storage = tide_storage_new(TIDE_CUDA, (size_t)((lead + tide_span(x)) * tide_dtype_size(x->dtype)));
    copies[k].data = copies[k].storage->data + lead * tide_dtype_size(x->dtype);
    l->words[l->written_word[k]].as_i64 = (intptr_t)copies[k].data;
  }
  l->seconds = INFINITY;
  for (int trial = 0; trial < TRIALS; trial++) {
    for (int k = 0; k < l->written.count; k++) tide_copy(&copies[k], &spans[k]);
    l->seconds = fmin(l->seconds, tide_timed_launch(&kernel, l->words));
  }
}

TIDE_NATIVE(time_source) {
  launch l;
  read_launch(lua, &l);
  tide_run(lua, l.name, run_trials, &l);
  return lua_pushnumber(lua, l.seconds), 1;
}

TIDE_NATIVE(may_tune) {
  return lua_pushboolean(lua, !tide_deterministic && !tide_dry_run && !tide_graph_recording()), 1;
}

TIDE_NATIVE(is_aligned) {
  return lua_pushboolean(lua, (uintptr_t)tide_check_tensor(lua, 1, "kernel")->data % TIDE_VECTOR_BYTES == 0), 1;
}
