-- tide.kernel: a CUDA kernel from a Lua string, compiled on first use.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local merged = require("tide.util").merged
local native = require "tide.native"
local signature = require "tide.kernel.signature"
local source = require "tide.kernel.source"

---@alias tide.KernelConstants table<string, number|boolean|tide.Dtype>
---@alias tide.KernelCount number|fun(values: table<string, any>): number

---@class tide.KernelDefinition
---@field source string the kernel's body
---@field arguments string such as "const T x[...rows, D], new T y[...rows, D], f32 eps"
---@field blocks tide.KernelCount rounded up; a function gets a table of the sizes, scalars and constants
---@field name? string for errors and profiles; by default "kernel"
---@field prelude? string device functions and types that the body uses
---@field shared? tide.KernelCount bytes of dynamic shared memory; by default 0
---@field constants? tide.KernelConstants with names in capitals; THREADS, the size of a block, is by default 256
---@field configurations? tide.KernelConstants[] further constants; the fastest is chosen for each set of sizes

---@class tide.Kernel
---@field configuration? tide.KernelConstants the one that the latest call used
---@field [string] any
---@overload fun(...: any): ...: tide.Tensor

local metatable = {}

local definition_options = check.options "tide.KernelDefinition"

---@param name string the function
---@param argument string
---@param constants any
---@return tide.KernelConstants # a copy
local function checked_constants(name, argument, constants)
  check.that(type(constants) == "table", name, argument, "a table of constants", constants)
  for key, value in pairs(constants) do
    check.that(signature.is_constant(key), name, "a constant's name", "in capitals", key)
    local ok = dtypes.bytes[value] or type(value) == "boolean" or type(value) == "number" and value * 0 == 0
    check.that(ok, name, key, "a finite number, a boolean or a dtype", value)
  end
  if constants.THREADS ~= nil then
    check.number(name, "THREADS", check.integer(name, "THREADS", constants.THREADS), 1, 1024)
  end
  return merged(constants)
end

---@param kernel tide.Kernel
---@param what "blocks"|"shared"
---@param values table
---@return integer
local function count_of(kernel, what, values)
  local count = kernel[what]
  if type(count) == "function" then
    count = count(values)
  end
  return math.ceil(check.number(kernel.name, what, count, 0, 2 ^ 31 - 1))
end

---@param values table
---@param names string[]
---@return string # equal just if the values of those names are
local function key_of(values, names)
  local parts = {}
  for i, name in ipairs(names) do
    parts[i] = type(values[name]) == "number" and ("%a"):format(values[name]) or tostring(values[name])
  end
  return table.concat(parts, " ")
end

---Launches the best configuration; or, where timing is not allowed, the first that works.
---@param kernel tide.Kernel
---@param bound table the sizes, scalars and constants
---@param overrides tide.KernelConstants
---@param words any[]
local function launch(kernel, bound, overrides, words)
  ---@param action function native.launch_source or native.time_source
  ---@param configuration tide.KernelConstants
  ---@return number? seconds
  local function try(action, configuration)
    local values = merged(bound, configuration, overrides)
    local variant = key_of(values, kernel.constant_names)
    kernel.texts[variant] = kernel.texts[variant] or source.text(kernel, values)
    local blocks, shared = count_of(kernel, "blocks", values), count_of(kernel, "shared", values)
    local ok, result = pcall(action, kernel.name, kernel.texts[variant], kernel.entry, blocks, values.THREADS, shared,
      kernel.kinds, words)
    if not ok then -- the compiler writes places as file(12)
      error((result:gsub("(\n[^\n]-)%((%d+)%): ", "%1:%2: ")), 0)
    end
    return result
  end
  local key = kernel.configurations[2] and tostring(native.deterministic()) .. key_of(bound, kernel.tuning_names)
  local chosen, least, problem = not key and kernel.configurations[1] or kernel.chosen[key], math.huge, nil
  for _, configuration in ipairs(chosen and {} or kernel.configurations) do
    local tunes = native.may_tune()
    local ok, outcome = pcall(try, tunes and native.time_source or native.launch_source, configuration)
    if ok and not tunes then
      kernel.configuration, kernel.chosen[key] = configuration, native.deterministic() and configuration or nil
      return
    elseif ok and outcome < least then
      chosen, least, kernel.chosen[key] = configuration, assert(outcome), configuration
    elseif not ok and tostring(outcome):find("interrupted") then
      kernel.chosen[key] = nil
      error(outcome, 0)
    elseif not ok then
      problem = problem or outcome
    end
  end
  kernel.configuration = chosen or error(problem, 0)
  try(native.launch_source, chosen)
end

---@param self tide.Kernel
---@param ... any the arguments that are not new, and then perhaps a table that replaces constants
---@return tide.Tensor ... the new ones
function metatable.__call(self, ...)
  local values, overrides = {...}, {}
  local extra = values[#self.given + 1]
  if table.maxn(values) > #self.given + (type(extra) == "table" and 1 or 0) then
    check.fail("%s: it takes %d arguments and a table of constants, got %d values", self.name, #self.given,
      table.maxn(values))
  elseif extra then
    overrides = checked_constants(self.name, "the constants", self.check_overrides(self.name, extra))
  end
  local call, results = {name = self.name, bound = merged(self.constants, overrides), leading = {}, tensors = {}}, {}
  signature.bind(call, self.given, values)
  for i, argument in ipairs(self.made) do
    results[i] = signature.allocate(call, argument)
  end
  local words = {}
  for i, word in ipairs(self.words) do
    local value = call.tensors[word.name] or call.bound[word.name]
    words[i] = word.dim and value:strides()[word.dim] or value == true and 1 or value or 0
  end
  native.as_op(self.name, function(given) -- so that a plan can tune it when it has real tensors
    launch(self, call.bound, overrides, given)
  end, words)
  return unpack(results)
end

---@param kernel tide.Kernel
---@param arguments tide.KernelArgument[]
local function list_names(kernel, arguments)
  local from_arguments, constants, sizes = {}, {}, {}
  for _, argument in ipairs(arguments) do
    table.insert(argument.new and kernel.made or kernel.given, argument)
    for _, name in ipairs {argument.type, unpack(argument.dims or {})} do
      from_arguments[name] = type(name) == "string" and not dtypes.bytes[name] or nil
    end
  end
  for name in pairs(merged(unpack(kernel.configurations))) do
    if from_arguments[name] then
      check.fail("kernel: a configuration cannot set %s, which the arguments' dtypes or sizes decide", name)
    end
  end
  for name in pairs(merged(from_arguments, kernel.constants, unpack(kernel.configurations))) do
    (signature.is_constant(name) and constants or sizes)[name] = "any"
  end
  kernel.constant_names = check.sorted_keys(constants)
  kernel.tuning_names = check.sorted_keys(merged(constants, sizes))
  kernel.check_overrides = check.options(constants)
end

---Makes a function that launches CUDA code, which is compiled on first use for the dtypes and constants of the call.
---`arguments` is a list in the manner of C. A tensor is `const` if it is only read, `new` if the call should allocate
---and return it, and `strided` if it need not be contiguous; names in its brackets are its sizes, which the body can
---use and every call checks. Names in capitals are fixed at compile time. A last table in a call replaces constants.
---Nothing checks the body's own accesses: one that is out of bounds can leave the GPU unusable until tide restarts.
---
---Example:
---
---    local scaled = tide.kernel {
---      arguments = "const T x[...n], f32 factor, new T y[...n]",
---      blocks = function(v) return v.n / v.THREADS end,
---      source = "if (i64 i = global_thread(); i < n) y[i] = convert<T>(factor * convert<f32>(x[i]));",
---    }
---    print(tide.gpu() and scaled(tide.ones({2, 3}, {device = "cuda"}), 0.5))
---@param definition tide.KernelDefinition
---@return tide.Kernel
local function new_kernel(definition)
  definition = definition_options("kernel", definition)
  local name = definition.name or "kernel"
  check.that(name:find("^[%a_][%w_]*$"), "kernel", "name", "letters, digits and underscores", name)
  check.that(definition.source, "kernel", "source", "a string", nil)
  check.that(definition.arguments, "kernel", "arguments", "a string", nil)
  local arguments, located = signature.parse(definition.arguments), source.locator(name)
  local kernel = {
    name = name, entry = name .. "_kernel", blocks = definition.blocks, shared = definition.shared or 0,
    body = located(definition.source, "source"), prelude = located(definition.prelude or "", "prelude"),
    constants = merged({THREADS = 256}, checked_constants("kernel", "constants", definition.constants or {})),
    configurations = {{}}, given = {}, made = {}, texts = {}, chosen = {},
  }
  for _, what in ipairs {"blocks", "shared"} do
    local count = kernel[what]
    check.that(type(count) == "number" or type(count) == "function", "kernel", what, "a number or a function", count)
  end
  check.list("kernel", "configurations", definition.configurations or {})
  for i, configuration in ipairs(definition.configurations or {}) do
    kernel.configurations[i] = checked_constants("kernel", "configuration " .. i, configuration)
  end
  list_names(kernel, arguments)
  kernel.words, kernel.kinds, kernel.declarations = source.layout(arguments)
  return setmetatable(kernel, metatable)
end

return new_kernel
