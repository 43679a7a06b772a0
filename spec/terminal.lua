-- Runs the program on a real pseudo-terminal. Every wait is for something that the program prints.
local ffi = require "ffi"

if not pcall(ffi.typeof, "struct terminal_wait") then -- busted loads this file again for each spec file
  ffi.cdef [[
    struct terminal_wait { int file; short wanted, happened; };
    int terminal_fork(int *file, char *name, void *modes, const unsigned short *size) __asm__("forkpty");
    int terminal_exec(const char *path, const char *first, ...) __asm__("execl");
    int terminal_poll(struct terminal_wait *waits, unsigned long count, int milliseconds) __asm__("poll");
    long terminal_read(int file, void *bytes, size_t count) __asm__("read");
    long terminal_write(int file, const void *bytes, size_t count) __asm__("write");
    int terminal_reap(int process, int *status, int options) __asm__("waitpid");
    int terminal_kill(int process, int signal) __asm__("kill");
    int terminal_close(int file) __asm__("close");
    void terminal_exit(int status) __asm__("_exit");
  ]]
end

local C = ffi.C
local PATIENCE_MS, POLLIN, SIGKILL = 60000, 1, 9
local READING, HAS_READ = "\27%[%?2004h>?> ", "\27%[%?2004l"

local Terminal = {}
Terminal.__index = Terminal

function Terminal:send(keys)
  assert(C.terminal_write(self.file, keys, #keys) == #keys)
end

-- Gives false once the program has ended.
function Terminal:receive()
  local ready = C.terminal_poll(ffi.new("struct terminal_wait", self.file, POLLIN), 1, PATIENCE_MS)
  assert(ready > 0, "the program is silent after: " .. self.unread)
  local bytes = ffi.new("char[4096]")
  local count = tonumber(C.terminal_read(self.file, bytes, 4096))
  self.unread = self.unread .. ffi.string(bytes, math.max(count, 0)):gsub("\r", "")
  return count > 0
end

-- Gives what came before the pattern.
function Terminal:expect(pattern)
  while not self.unread:find(pattern) do
    assert(self:receive(), ("the program ended before %q, after: %s"):format(pattern, self.unread))
  end
  local first, last = self.unread:find(pattern)
  local before = self.unread:sub(1, first - 1)
  self.unread = self.unread:sub(last + 1)
  return before
end

-- Gives what is printed until the next prompt.
function Terminal:prompt()
  return self:expect(READING)
end

-- Types the keys and Enter, and gives the answer.
function Terminal:enter(keys)
  self:send(keys .. "\r")
  self:expect(HAS_READ)
  return self:prompt()
end

-- Types Ctrl-D, and gives the exit status.
function Terminal:leave()
  self:send("\4")
  repeat until not self:receive()
  return self:reap()
end

function Terminal:reap()
  local status = ffi.new("int[1]")
  C.terminal_reap(self.process, status, 0)
  C.terminal_close(self.file)
  self.process = nil
  return status[0]
end

function Terminal:kill()
  if self.process then
    C.terminal_kill(self.process, SIGKILL)
    self:reap()
  end
end

-- `variables` and `arguments` are shell words.
return function(variables, arguments)
  local command = ("exec env TERM=xterm NO_COLOR=1 %s '%s' %s"):format(variables, _G.TIDE_PROGRAM, arguments)
  local file = ffi.new("int[1]")
  local process = C.terminal_fork(file, nil, nil, ffi.new("unsigned short[4]", 50, 200))
  if process == 0 then
    C.terminal_exec("/bin/sh", "sh", "-c", command, nil)
    C.terminal_exit(127)
  end
  assert(process > 0, "no pseudo-terminal")
  return setmetatable({file = file[0], process = process, unread = ""}, Terminal)
end
