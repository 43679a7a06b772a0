// The loops behind tide.data's token files and loaders. lua/tide/data/ checks what users give.
#include <lualib.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "lua/binding/binding.h"
#include "runtime/tensor.h"

enum { IGNORED = -100, SHUFFLE_ROUNDS = 8 };

static const char MAPPING[] = "tide.token_mapping";

typedef struct {
  char *base;
  int64_t header, width, count;
  int64_t fortran_rows; // of a matrix that is stored column by column, or else 0
  bool is_signed, big_endian;
} mapping;

// Touching a page that a file no longer has raises SIGBUS. During a copy that ends the copy; any other is passed on.
static _Thread_local jmp_buf *volatile copying;
static struct sigaction earlier_action;

static void on_bus_error(int signal) {
  if (copying) _longjmp(*copying, 1);
  sigaction(signal, &earlier_action, NULL);
  raise(signal);
}

static void catch_bus_errors(void) {
  struct sigaction found;
  sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, &found);
  if (found.sa_handler != on_bus_error) earlier_action = found;
}

static size_t mapped_bytes(const mapping *m) { return (size_t)(m->header + m->width * m->count); }

static int unmap(lua_State *lua) {
  const mapping *m = lua_touserdata(lua, 1);
  return munmap(m->base, mapped_bytes(m)), 0;
}

// (file, header bytes, bytes per token, tokens, signed, big-endian, Fortran rows): a mapping that outlives the file, or
// nil and a reason.
TIDE_NATIVE(map_tokens) {
  FILE *file = *(FILE **)luaL_checkudata(lua, 1, LUA_FILEHANDLE);
  mapping wanted = {NULL, luaL_checkinteger(lua, 2), luaL_checkinteger(lua, 3), luaL_checkinteger(lua, 4)};
  wanted.is_signed = lua_toboolean(lua, 5), wanted.big_endian = lua_toboolean(lua, 6);
  wanted.fortran_rows = lua_tointeger(lua, 7);
  mapping *m = lua_newuserdata(lua, sizeof *m);
  *m = wanted;
  m->base = mmap(NULL, mapped_bytes(m), PROT_READ, MAP_SHARED, fileno(file), 0);
  if (m->base == MAP_FAILED) return luaL_fileresult(lua, 0, NULL);
  catch_bus_errors();
  return luaL_setmetatable(lua, MAPPING), 1;
}

static int32_t *check_ids(lua_State *lua, int index, int64_t least) {
  const tide_tensor *x = tide_check_tensor(lua, index, "tokens");
  bool fits = x->device == TIDE_CPU && x->dtype == TIDE_I32 && tide_is_contiguous(x) && tide_count(x) >= least;
  luaL_argcheck(lua, fits, index, "must be contiguous i32 on cpu, and long enough");
  return (int32_t *)x->data;
}

// The usual layout, as a loop that the compiler can vectorise. A header may leave the ids unaligned.
#define COPY_IN_ORDER(type)                                                                                            \
  {                                                                                                                    \
    type id, seen = 0;                                                                                                 \
    for (int64_t i = 0; i < count; i++)                                                                                \
      memcpy(&id, start + (first + i) * sizeof id, sizeof id), seen |= id, ids[i] = (int32_t)id;                       \
    return seen;                                                                                                       \
  }

// Gives every bit that is set in some token.
static uint64_t convert(mapping m, int64_t first, int64_t count, int32_t *ids) {
  const char *start = m.base + m.header;
  const bool in_order = !m.big_endian && !m.fortran_rows;
  if (in_order && m.width == 1) COPY_IN_ORDER(uint8_t)
  if (in_order && m.width == 2) COPY_IN_ORDER(uint16_t)
  if (in_order && m.width == 4) COPY_IN_ORDER(uint32_t)
  if (in_order && m.width == 8) COPY_IN_ORDER(uint64_t)
  const int64_t columns = m.fortran_rows ? m.count / m.fortran_rows : 0;
  uint64_t bits = 0;
  for (int64_t i = first; i < first + count; i++) {
    uint64_t id = 0;
    memcpy(&id, start + m.width * (columns ? i % columns * m.fortran_rows + i / columns : i), m.width);
    if (m.big_endian) id = __builtin_bswap64(id) >> (64 - 8 * m.width);
    bits |= id, ids[i - first] = (int32_t)id;
  }
  return bits;
}

// Copies tokens, and gives NULL or what is wrong with them.
__attribute__((noinline)) static const char *read_ids(const mapping *m, int64_t first, int64_t count, int32_t *ids) {
  const uint64_t bits = convert(*m, first, count, ids);
  if (m->is_signed && bits >> (8 * m->width - 1)) return "it has a negative token";
  return bits > INT32_MAX ? "it has a token above 2147483647" : NULL;
}

// (mapping, first, count, ids, at), all from 0: copies tokens into a tensor. Gives nothing, or the reason why not.
TIDE_NATIVE(copy_tokens) {
  const mapping *m = luaL_checkudata(lua, 1, MAPPING);
  int64_t first = luaL_checkinteger(lua, 2), count = luaL_checkinteger(lua, 3), at = luaL_checkinteger(lua, 5);
  luaL_argcheck(lua, first >= 0 && count >= 0 && at >= 0 && count <= m->count - first, 2, "out of range");
  int32_t *ids = check_ids(lua, 4, at + count) + at;
  const char *volatile problem = "it has shrunk since it was opened, or its disk has failed";
  jmp_buf escape;
  copying = &escape;
  if (_setjmp(escape) == 0) problem = read_ids(m, first, count, ids);
  copying = NULL;
  return lua_pushstring(lua, problem), 1;
}

// (index, count, seed, epoch): where a permutation of 0 to count - 1 sends the index. A Feistel network permutes the
// next power of 4, and is applied again until the result is in range. Checkpoints depend on this order.
TIDE_NATIVE(shuffled) {
  uint64_t index = luaL_checkinteger(lua, 1), count = luaL_checkinteger(lua, 2), seed = luaL_checkinteger(lua, 3);
  uint64_t epoch = luaL_checkinteger(lua, 4), half = 2;
  luaL_argcheck(lua, index < count && count <= 1ULL << 53, 1, "out of range");
  while (1ULL << 2 * half < count) half++;
  const uint64_t mask = (1ULL << half) - 1;
  do {
    for (uint64_t round = 0; round < SHUFFLE_ROUNDS; round++) {
      const uint64_t key[] = {index & mask, round, epoch, seed};
      index = (index & mask) << half | ((index >> half ^ XXH3_64bits(key, sizeof key)) & mask);
    }
  } while (index >= count);
  return lua_pushinteger(lua, (lua_Integer)index), 1;
}

// (ids): a hash that any JSON writer keeps exact.
TIDE_NATIVE(hash_tokens) {
  const int32_t *ids = check_ids(lua, 1, 0);
  return lua_pushnumber(lua, (uint32_t)XXH3_64bits(ids, tide_count(tide_to_tensor(lua, 1)) * sizeof *ids)), 1;
}

// (batch, rows, length, separator, most): the batch holds ids, targets, then room for most + 1 offsets. Ends a document
// after each separator and each row. Gives the number of targets left, and of document ends that found no room.
TIDE_NATIVE(mark_documents) {
  int64_t rows = luaL_checkinteger(lua, 2), length = luaL_checkinteger(lua, 3), most = luaL_checkinteger(lua, 5);
  int64_t separator = luaL_checkinteger(lua, 4), total = rows * length, counted = total, merged = 0, used = 0;
  luaL_argcheck(lua, rows > 0 && length > 0 && most >= rows, 5, "out of range");
  int32_t *ids = check_ids(lua, 1, 2 * total + most + 1), *targets = ids + total, *offsets = targets + total;
  offsets[0] = 0;
  for (int64_t row = 0, spare = most - rows; row < rows; row++) {
    const int64_t end = (row + 1) * length;
    for (int64_t i = end - length; i < end; i++) {
      if (ids[i] != separator) continue;
      targets[i] = IGNORED, counted--;
      if (i + 1 == end) break;
      if (spare-- > 0)
        offsets[++used] = (int32_t)i + 1;
      else
        merged++;
    }
    offsets[++used] = (int32_t)end;
  }
  while (used < most) offsets[++used] = (int32_t)total;
  return lua_pushinteger(lua, counted), lua_pushinteger(lua, merged), 2;
}

TIDE_BINDING(token_files) { tide_set_metamethod(lua, MAPPING, "__gc", unmap); }
