// The prompt's line editor: libedit, with completion and bracketed paste.
#include <errno.h>
#include <fcntl.h>
#include <histedit.h>
#include <lauxlib.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <sys/select.h>
#include <unistd.h>
#include <wchar.h>

#include "lua/program/terminal.h"

enum { HISTORY_ENTRIES = 10000, PROMPT = 1, COMPLETER = 2 };

static EditLine *editor;
static History *entries;
static lua_State *reader; // has read_line's arguments on its stack

static char *prompt(EditLine *unused) { return (void)unused, (char *)lua_tostring(reader, PROMPT); }

static bool more_is_waiting(void) { return poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0) > 0; }

static void on_continue(int signal) { (void)signal; } // only ends the wait below

// Gives false after Ctrl-C, whether it comes during the wait or just before.
static bool wait_for_key(void) {
  sigset_t blocked, usual;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGINT);
  sigprocmask(SIG_BLOCK, &blocked, &usual);
  while (!tide_interrupted()) {
    fd_set input = {0};
    FD_SET(STDIN_FILENO, &input);
    if (pselect(STDIN_FILENO + 1, &input, NULL, NULL, NULL, &usual) >= 0 || errno != EINTR || tide_interrupted()) break;
    el_set(editor, EL_PREP_TERM, 0); // back from Ctrl-Z, and the shell has reset the terminal
    el_set(editor, EL_PREP_TERM, 1);
    el_set(editor, EL_REFRESH);
  }
  sigprocmask(SIG_SETMASK, &usual, NULL);
  return !tide_interrupted();
}

// Decodes one character. A pasted CRLF is one line end.
static int read_key(EditLine *unused, wchar_t *key) {
  static int other_half = -1;
  mbstate_t state = {0};
  (void)unused;
  for (char byte; wait_for_key() && read(STDIN_FILENO, &byte, 1) == 1;) {
    bool skipped = (unsigned char)byte == other_half, ends_line = byte == '\r' || byte == '\n';
    other_half = ends_line && !skipped && more_is_waiting() ? '\r' + '\n' - byte : -1;
    size_t used = mbrtowc(key, &byte, 1, &state);
    if (used == (size_t)-1) { // what came before is not UTF-8, and is dropped
      state = (mbstate_t){0};
      used = mbrtowc(key, &byte, 1, &state);
    }
    if (used <= 1 && !skipped) return 1;
  }
  return 0;
}

static void insert(wchar_t key) { el_winsertstr(editor, (wchar_t[]){key, 0}); }

// The terminal has announced a paste. All of it is text, to be run at the next Enter.
static unsigned char paste(EditLine *unused, int last_key) {
  static const wchar_t END[] = L"\033[201~";
  size_t matched = 0;
  (void)unused, (void)last_key;
  for (wchar_t key; END[matched] && read_key(editor, &key);) {
    matched = key == END[matched] ? matched + 1 : key == END[0];
    insert(key == '\r' ? '\n' : key);
  }
  el_deletestr(editor, (int)matched);
  return CC_REFRESH;
}

static unsigned char complete(EditLine *unused, int last_key) {
  (void)unused, (void)last_key;
  if (more_is_waiting()) return insert('\t'), CC_REFRESH; // a paste that the terminal did not announce
  const LineInfo *line = el_line(editor);
  lua_settop(reader, COMPLETER);
  lua_pushvalue(reader, COMPLETER);
  lua_pushlstring(reader, line->buffer, (size_t)(line->cursor - line->buffer));
  if (lua_pcall(reader, 1, 2, 0) != 0 || !lua_isstring(reader, -2)) return CC_ERROR;
  el_insertstr(editor, lua_tostring(reader, -2));
  if (!lua_isstring(reader, -1)) return CC_REFRESH;
  printf("\n%s\n", lua_tostring(reader, -1));
  return CC_REDISPLAY;
}

static void start_editor(lua_State *lua) {
  static const char *const KEYS[][2] = {{"^I", "complete"},
                                        {"\033[200~", "paste"},
                                        {"^R", "em-inc-search-prev"},
                                        {"^W", "ed-delete-prev-word"},
                                        {"\033[3~", "ed-delete-next-char"},
                                        {"\033[1;5C", "em-next-word"},
                                        {"\033[1;5D", "ed-prev-word"}};
  if (editor) return;
  setlocale(LC_CTYPE, "C.UTF-8");
  entries = history_init();
  editor = entries ? el_init("tide", stdin, stdout, stderr) : NULL;
  if (!editor) luaL_error(lua, "cannot start the line editor");
  history(entries, &(HistEvent){0}, H_SETSIZE, HISTORY_ENTRIES);
  history(entries, &(HistEvent){0}, H_SETUNIQUE, 1);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_HIST, history, entries);
  el_set(editor, EL_PROMPT, prompt);
  el_wset(editor, EL_GETCFN, read_key);
  el_set(editor, EL_ADDFN, "complete", "Complete a name", complete);
  el_set(editor, EL_ADDFN, "paste", "Take pasted text", paste);
  for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++) el_set(editor, EL_BIND, KEYS[i][0], KEYS[i][1], NULL);
  sigaction(SIGCONT, &(struct sigaction){.sa_handler = on_continue, .sa_flags = SA_RESTART}, NULL);
}

// (prompt, completer, whether the terminal takes escape codes)
static int read_line(lua_State *lua) {
  luaL_checkstring(lua, PROMPT);
  bool escapes = lua_toboolean(lua, 3);
  start_editor(lua);
  reader = lua;
  el_set(editor, EL_PREP_TERM, 1);
  if (escapes) fputs("\033[?2004h", stdout);
  const char *line = el_gets(editor, &(int){0});
  if (escapes) fputs("\033[?2004l", stdout);
  fflush(stdout);
  if (tide_interrupted()) return tide_forget_interrupt(), lua_pushboolean(lua, false), 1;
  return lua_pushstring(lua, line), 1;
}

static int remember(lua_State *lua) {
  start_editor(lua);
  history(entries, &(HistEvent){0}, H_ENTER, luaL_checkstring(lua, 1));
  return 0;
}

// (path, text). One write, so that several processes can share the file.
static int append_privately(lua_State *lua) {
  size_t length;
  const char *text = luaL_checklstring(lua, 2, &length);
  int file = open(luaL_checkstring(lua, 1), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  lua_pushboolean(lua, file >= 0 && write(file, text, length) == (ssize_t)length);
  if (file >= 0) close(file);
  return 1;
}

void tide_register_editor(lua_State *lua) {
  static const luaL_Reg functions[] = {
      {"read_line", read_line}, {"remember", remember}, {"append_privately", append_privately}, {0}};
  luaL_register(lua, NULL, functions);
}
