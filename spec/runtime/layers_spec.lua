-- Reads the sources, and holds them to the order of layers in docs/architecture.md.
local check = require "tide.check"
local support = require "spec.support"

-- From the top down. A folder is in the first layer that it matches.
local LAYERS = {"/program$", "/module$", "/binding$", "^kernels/[^/]*$", "^runtime"}
local BINDING = 3

local function sources(pattern, comments)
  local texts = {}
  for path in support.shell("find kernels lua runtime -type f"):gmatch("[^\n]+") do
    texts[path] = path:find(pattern) and support.read_file(path):gsub(comments, "") or nil
  end
  return texts
end

-- A graph is, for each user, each thing that it uses and the evidence.
local function add(graph, from, to, why)
  if from ~= to then
    graph[from] = graph[from] or {}
    graph[from][to] = why
  end
end

local function grouped(graph, group_of)
  local groups = {}
  for from, uses in pairs(graph) do
    for to, why in pairs(uses) do
      add(groups, group_of(from), group_of(to), why)
    end
  end
  return groups
end

local function circles(graph)
  local found, path, depth_of, done = {}, {}, {}, {}
  local function visit(node)
    if depth_of[node] then
      found[#found + 1] = table.concat(path, "; ", depth_of[node])
    elseif not done[node] then
      depth_of[node] = #path + 1
      for _, used in ipairs(check.sorted_keys(graph[node] or {})) do
        path[#path + 1] = graph[node][used]
        visit(used)
        path[#path] = nil
      end
      depth_of[node], done[node] = nil, true
    end
  end
  for _, node in ipairs(check.sorted_keys(graph)) do
    visit(node)
  end
  return found
end

local function requires(texts)
  local graph = {}
  for path, text in pairs(texts) do
    for name in text:gmatch("require[ (]*[\"'](tide[%w_.]*)") do
      local base = "lua/" .. name:gsub("%.", "/")
      add(graph, path, texts[base .. ".lua"] and base .. ".lua" or base .. "/init.lua", path .. " requires " .. name)
    end
    if path:find("^lua/tide/ops/") then
      add(graph, "lua/tide/init.lua", path, "lua/tide/init.lua loads " .. path)
    end
  end
  return graph
end

local function includes(texts)
  local graph = {}
  for path, text in pairs(texts) do
    for header in text:gmatch('#include ["<]([^">]*)') do
      add(graph, path, texts[header] and header or path, path .. " includes " .. header)
    end
  end
  return graph
end

-- Each file's uses of the functions that C files export. A header that declares one uses it too.
local function calls(texts)
  local graph, homes = {}, {}
  for path, text in pairs(texts) do
    for front, name in (path:find("%.c$") and text or ""):gmatch("\n([%a_][%w_ *]-)([%w_]+)%b()%s*{") do
      if front:find("[ *]$") and not front:find("^static") then
        homes[name] = homes[name] or {}
        homes[name][path] = true -- a back end and its stand-in define the same
      end
    end
  end
  for path, text in pairs(texts) do
    for name in text:gsub('"[^"\n]*"', ""):gmatch("[%a_][%w_]*") do
      for home in pairs(homes[name] and not homes[name][path] and homes[name] or {}) do
        add(graph, path, home, path .. " uses " .. name)
      end
    end
  end
  return graph
end

local function folder_of(path)
  return path:match("(.*)/")
end

local function layer_of(path)
  for layer, pattern in ipairs(LAYERS) do
    if folder_of(path):find(pattern) then
      return layer
    end
  end
  error(path .. " is in no layer")
end

local function upward(graph)
  local found = {}
  for from, uses in pairs(graph) do
    for to, why in pairs(uses) do
      found[#found + 1] = layer_of(to) < layer_of(from) and why or nil
    end
  end
  return found
end

describe("the layers", function()
  local lua, c = requires(sources("^lua/tide/.*%.lua$", "%-%-[^\n]*")), sources("%.[ch]u?h?$", "//[^\n]*")
  local called, included = calls(c), includes(c)

  it("are read from the sources", function()
    assert.truthy(lua["lua/tide/ops/elementwise.lua"]["lua/tide/trace/init.lua"])
    assert.truthy(called["runtime/storage.c"]["runtime/pool.c"])
    assert.truthy(included["kernels/common/device.cuh"]["runtime/dtype_table.h"])
    local tied = calls {
      ["runtime/a.c"] = "\nvoid a(void) { b(); }", ["kernels/b/b.c"] = "\nchar *b(int x,\n int y) {\n  a();\n}",
    }
    assert.same({"kernels/b/b.c uses a; runtime/a.c uses b"}, circles(tied))
    assert.same({"runtime/a.c uses b"}, upward(tied))
  end)

  it("have no circle among Lua's modules, or among their folders", function()
    assert.same({}, circles(lua))
    assert.same({}, circles(grouped(lua, function(path) return path:match("^lua/tide/([%w_]+)") end)))
  end)

  it("have no C that calls or includes upward", function()
    assert.same({}, upward(called))
    assert.same({}, upward(included))
  end)

  it("have no circle among the kernels' folders", function()
    local both = grouped(called, folder_of)
    for from, uses in pairs(grouped(included, folder_of)) do
      for to, why in pairs(uses) do
        add(both, from, to, why)
      end
    end
    for folder in pairs(both) do
      both[folder] = folder:find("^kernels/") and both[folder] or nil
    end
    assert.same({}, circles(both))
  end)

  it("have no circle among the C files of a folder below the binding", function()
    local within = {}
    for from, uses in pairs(called) do
      for to, why in pairs(uses) do
        add(within, from, folder_of(from) == folder_of(to) and layer_of(from) > BINDING and to or from, why)
      end
    end
    assert.same({}, circles(within))
  end)
end)
