-- The base of layers and models. A module's parameters, buffers and children are simply its fields, or the entries of
-- plain tables in its fields. They are named by their dotted paths, and always listed in the order of those names.
local autograd = require "tide.autograd"
local check = require "tide.check"
local create = require "tide.ops.create"
local dtypes = require "tide.dtypes"
local in_place = require "tide.ops.in_place"
local native = require "tide.native"
local parameter_names = require "tide.nn.parameter_names"
local util = require "tide.util"
local watch = require "tide.watch"

---@class tide.Module
---@field training boolean
---@field class_name string
---@field init fun(self: tide.Module, ...: any)
---@field forward fun(self: tide.Module, ...: any): ...: any
---@field [any] any
---@overload fun(...: any): any
local Module = {}

local classes = setmetatable({}, {__mode = "k"})
local HOOKS = {} -- the key of a module's list of them, which no name can clash with
local KEPT = {} -- likewise, that of what `generate` keeps from one call to the next
local hook_options = check.options "Module:hook"
local load_options = check.options "Module:load_state"

---@param value any
---@return boolean
local function is_module(value)
  return type(value) == "table" and classes[getmetatable(value) or false] ~= nil
end

---@param value tide.Module
---@param class tide.Module
---@return boolean # whether it is of that class or a subclass
local function is_a(value, class)
  local own = getmetatable(value)
  while classes[own] and own ~= class do
    own = getmetatable(own).__index
  end
  return own == class
end

---Whether a caller may do a module's work itself, to fuse it: the module has that `forward`, and no hook.
---@param module tide.Module
---@param forward? function by default, any will do
---@return boolean
local function may_bypass(module, forward)
  return not rawget(module, HOOKS) and (not forward or module.forward == forward)
end

---@param value any
---@return boolean
local function is_parameter(value)
  return native.is_tensor(value) and autograd.peek(value).parameter ~= nil
end

---@param tensor tide.Tensor floating point
---@param dtype? tide.Dtype
---@return tide.Dtype? # the tensor's, in a module of that dtype
local function dtype_in(tensor, dtype)
  return is_parameter(tensor) and autograd.peek(tensor).parameter.f32 and dtypes.accumulator[dtype] or dtype
end

---Every tensor and module below `root`, under each name that it has.
---@param root tide.Module
---@return {name: string, value: any}[] # sorted by name
local function members(root)
  local found, ancestors = {}, {}
  ---@param holder table
  ---@param prefix string
  local function walk(holder, prefix)
    ancestors[holder] = true
    for key, value in pairs(holder) do
      local name = (type(key) == "string" or type(key) == "number") and not ancestors[value] and prefix .. key
      if name and (is_module(value) or native.is_tensor(value)) then
        found[#found + 1] = {name = name, value = value}
      end
      if name and (is_module(value) or type(value) == "table" and not getmetatable(value)) then
        walk(value, name .. ".")
      end
    end
    ancestors[holder] = nil
  end
  walk(root, "")
  table.sort(found, function(a, b)
    return a.name < b.name
  end)
  return found
end

---Far quicker than `members`, as it makes no names.
---@param root tide.Module
---@return tide.Module[] # it and every module below it, once each and in no fixed order
local function all_modules(root)
  local found, holders, seen = {root}, {root}, {[root] = true}
  for _, holder in ipairs(holders) do
    for key, value in pairs(holder) do
      if type(value) == "table" and not seen[value] and (type(key) == "string" or type(key) == "number") then
        seen[value], found[#found + 1] = true, is_module(value) and value or nil
        holders[#holders + 1] = (is_module(value) or not getmetatable(value)) and value or nil
      end
    end
  end
  return found
end

---@param root tide.Module
---@param wanted fun(value: any): boolean
---@return fun(): string?, any # each such member once, under its first name
local function each(root, wanted)
  local list, seen, at = members(root), {}, 0
  return function()
    repeat
      at = at + 1
    until not list[at] or wanted(list[at].value) and not seen[list[at].value]
    if list[at] then
      seen[list[at].value] = true
      return list[at].name, list[at].value
    end
  end
end

---@return fun(): string?, tide.Tensor # an iterator; tied weights come once
function Module:named_parameters()
  return each(self, is_parameter)
end

---@return fun(): string?, tide.Module # an iterator over all the modules below this one
function Module:named_modules()
  return each(self, is_module)
end

---The weights to learn, sorted by name, with tied ones once.
---@return tide.Tensor[]
function Module:parameters()
  return parameter_names.list(self:named_parameters())
end

---@return table<string, tide.Tensor> # every parameter and buffer, sharing its memory
function Module:state()
  local state = {}
  for name, tensor in each(self, native.is_tensor) do
    state[name] = tensor:detach()
  end
  return state
end

---Copies values in, converting them. If anything is wrong, nothing changes.
---It first checks every name and shape, and that tied names agree. The values may be the module's own tensors.
---@param tensors table<string, tide.Tensor>
---@param options? {strict: boolean?} with `strict = false`, names may be missing or left over
---@return tide.Module self
function Module:load_state(tensors, options)
  check.that(type(tensors) == "table", "load_state", "tensors", "a table from names to tensors", tensors)
  local strict, known, covered, copies = load_options("load_state", options).strict ~= false, {}, {}, {}
  for _, member in ipairs(members(self)) do
    local target, source = member.value, tensors[member.name]
    if native.is_tensor(target) and source ~= nil then
      local fits = native.is_tensor(source) and native.same_shape(source, target)
      check.that(fits, "load_state", member.name, "a tensor of shape " .. check.shape_text(target:shape()), source)
      known[member.name], covered[target] = true, true
      copies[#copies + 1] = {name = member.name, target = target, source = source}
    end
  end
  for name, tensor in each(self, native.is_tensor) do
    if strict and not covered[tensor] then
      check.fail("load_state: %s is missing", name)
    end
  end
  for _, name in ipairs(strict and check.sorted_keys(tensors) or {}) do
    if not known[name] then
      check.fail("load_state: %s has no tensor named %s", self.class_name, name)
    end
  end
  in_place.load_together(copies)
  return self
end

---Converts every tensor in place. Integer buffers keep their dtype, and parameters marked f32 never become half.
---@param ... string a dtype, a device, or both
---@return tide.Module self
function Module:to(...)
  local dtype, device = create.destination(...)
  check.that(not dtype or dtypes.of_models[dtype], "to", "a module's dtype", "floating point of 16 bits or more", dtype)
  local converted = {}
  for _, tensor in each(self, native.is_tensor) do
    local wanted = dtypes.accumulator[tensor:dtype()] and dtype_in(tensor, dtype)
    local before = tensor:detach()
    local after = before:to {dtype = wanted, device = device}
    converted[tensor] = after ~= before and after or nil
  end
  for tensor, replacement in pairs(converted) do -- only now, as the copies may have run out of memory
    autograd.move_leaf(tensor, replacement)
  end
  return self
end

---Sets the field `training` here and in every module below.
---@param training? boolean by default true
---@return tide.Module self
function Module:train(training)
  check.that(training == nil or type(training) == "boolean", "train", "training", "true or false", training)
  for _, module in ipairs(all_modules(self)) do
    watch.write(module, "training", training ~= false)
  end
  return self
end

---`train(false)`, which turns dropout off.
---@return tide.Module self
function Module:eval()
  return self:train(false)
end

---A copy that shares no tensor with this module. Tied weights stay tied, and frozen ones frozen. Gradients and hooks
---are left behind.
---
---Example:
---    local policy = tide.nn.MLP {width = 8}
---    local reference = policy:clone():eval()
---@return tide.Module
function Module:clone()
  local copies = {}
  ---@param value any
  ---@return any
  local function copy(value)
    if copies[value] then
      return copies[value]
    elseif native.is_tensor(value) then
      copies[value] = value:detach():clone()
      autograd.record_of(copies[value]).parameter = autograd.peek(value).parameter
      autograd.set_requires_grad(copies[value], (autograd.node_of(value) or {}).leaf ~= nil)
    elseif is_module(value) or type(value) == "table" and not getmetatable(value) then
      local fresh = setmetatable({}, getmetatable(value))
      copies[value] = fresh
      for key, field in pairs(value) do
        if key ~= HOOKS and key ~= KEPT then
          fresh[is_module(key) and copy(key) or key] = copy(field)
        end
      end
    end
    return copies[value] or value
  end
  return copy(self)
end

---Calls `fn` with the module's results whenever the module is called. Each value that it returns, unless nil, replaces
---the result in that place. Hooks run in the order in which they were added.
---
---Example:
---    local layer, seen = tide.nn.MLP {width = 8}, nil
---    local remove = layer.up:hook(function(y)
---      seen = y
---      return y * 0
---    end)
---    print(layer(tide.randn {2, 8}), seen)
---    remove()
---@param fn function
---@param options? {inputs: boolean?} with `inputs`, it runs before the module, and reads or replaces the arguments
---@return fun() # removes the hook
function Module:hook(fn, options)
  check.callable("hook", "fn", fn)
  local hook = {fn = fn, inputs = hook_options("hook", options).inputs or false}
  ---@param added? table
  local function rewrite(added) -- into a new list, as a call may be walking the old one
    local list = {}
    for _, other in ipairs(rawget(self, HOOKS) or list) do
      list[#list + 1] = other ~= hook and other or nil
    end
    list[#list + 1], watch.hooks[hook] = added, added and true
    rawset(self, HOOKS, list[1] and list)
    watch.change_world()
  end
  rewrite(hook)
  return function() rewrite(nil) end
end

---Makes the methods of each class in a table refuse a `self` that is no module.
---@param holder table
local function guard_methods(holder)
  for _, class in pairs(holder) do
    if class == Module or classes[class] then
      check.methods(class, "a module", is_module)
    end
  end
end

guard_methods {Module}

-- Makes the module. A class defines its own.
function Module.init() end

---@param self tide.Module
function Module.forward(self)
  check.fail("%s: this module has no forward method", self.class_name)
end

---@param hooks table[]
---@param inputs boolean which of them to run
---@param ... any
---@return any ... as the hooks leave them
local function through(hooks, inputs, ...)
  local values = util.pack(...)
  for _, hook in ipairs(hooks) do
    local given = util.pack()
    if hook.inputs == inputs then
      given = util.pack(hook.fn(unpack(values, 1, values.n)))
    end
    for i = 1, math.min(given.n, values.n) do
      if given[i] ~= nil then
        check.that(native.is_tensor(given[i]) or not native.is_tensor(values[i]), "hook",
          "what replaces a tensor", "a tensor", given[i])
        values[i] = given[i]
      end
    end
  end
  return unpack(values, 1, values.n)
end

---@param module tide.Module
---@param ... any
---@return any ...
local function call(module, ...)
  watch.read(module, "training")
  local hooks = rawget(module, HOOKS)
  if hooks then
    return through(hooks, false, module:forward(through(hooks, true, ...)))
  end
  return module:forward(...)
end

---@param module tide.Module
---@return string # its class, and a line for each tensor
local function outline(module)
  local lines, count = {}, 0
  for name, tensor in each(module, native.is_tensor) do
    lines[#lines + 1] = ("\n  %s  %s %s"):format(name, tensor:dtype(), check.shape_text(tensor:shape()))
    count = count + (is_parameter(tensor) and tensor:numel() or 0)
  end
  return ("%s, %d parameters%s"):format(module.class_name, count, table.concat(lines))
end

---Makes a class. Define its `init` and `forward`; calling it makes a module, and calling that runs `forward`.
---@param name string
---@param parent? tide.Module a class to inherit from
---@return tide.Module
local function new_class(name, parent)
  check.that(type(name) == "string", "Module", "name", "a string", name)
  check.that(parent == nil or classes[parent], "Module", "parent", "a class", parent)
  local class = {class_name = name, __call = call, __tostring = outline}
  class.__index, classes[class] = class, true
  return setmetatable(class, {
    __index = parent or Module,
    __call = function(_, ...)
      local module = setmetatable({training = true}, class)
      module:init(...)
      return module
    end,
  })
end

local parameter_options = check.options "marked"

---@param weight tide.Tensor
---@param options? {f32: boolean?}
---@return tide.Tensor weight
local function marked(weight, options)
  autograd.set_requires_grad(weight, true)
  autograd.record_of(weight).parameter = {f32 = parameter_options("parameter", options).f32}
  return weight
end

---Marks a tensor as a weight to learn.
---@param tensor tide.Tensor
---@param options? {f32: boolean?} `f32` spares it when its module is converted to half precision
---@return tide.Tensor # contiguous, with no history
local function parameter(tensor, options)
  local floating = native.is_tensor(tensor) and dtypes.accumulator[tensor:dtype()]
  check.that(floating, "parameter", "tensor", "a floating-point tensor", tensor)
  return marked(tensor:detach():contiguous(), options)
end

---@type tide.Tensor? inside `without_values`, the one element that every new parameter repeats
local placeholder

---Makes a weight to learn. Unlike `parameter`, it costs nothing while `tide.models.load` builds a model to fill.
---@param shape integer[]
---@param make fun(shape: integer[]): tide.Tensor gives the initial values, as `tide.ones` does
---@param options? {f32: boolean?} `f32` spares it when its module is converted to half precision
---@return tide.Tensor
local function new_parameter(shape, make, options)
  check.callable("new_parameter", "make", make)
  return placeholder and marked(native.kernels.expand(placeholder, shape), options) or parameter(make(shape), options)
end

---Makes a module whose parameters have their shapes but no memory. Each must then be given to `set_values`.
---@param class tide.Module
---@param config table
---@return tide.Module
local function without_values(class, config)
  placeholder = native.from_table(0, "f32", "cpu")
  return util.finally(function() placeholder = nil end, pcall(class --[[@as function]], config))
end

---@param model tide.Module
---@return boolean # whether it or a module below it has a hook
local function has_hooks(model)
  for _, module in ipairs(next(watch.hooks) and all_modules(model) or {model}) do
    if not may_bypass(module) then
      return true
    end
  end
  return false
end

---Calls a function in eval mode and with no gradients. Each module then gets its own mode back, even after an error.
---@param model tide.Module
---@param fn function
---@param ... any its arguments
---@return any ...
local function evaluating(model, fn, ...)
  local modes = {}
  for _, module in ipairs(all_modules(model)) do
    modes[module] = module.training
  end
  return util.finally(function()
    for module, training in pairs(modes) do
      module.training = training
    end
  end, pcall(autograd.with_mode, false, function(...)
    model:eval()
    return fn(...)
  end, ...))
end

return {
  new_class = new_class, parameter = parameter, new_parameter = new_parameter, without_values = without_values,
  set_values = autograd.move_leaf, dtype_in = dtype_in, evaluating = evaluating, guard_methods = guard_methods,
  is_module = is_module, is_a = is_a, may_bypass = may_bypass, has_hooks = has_hooks, KEPT = KEPT,
}
