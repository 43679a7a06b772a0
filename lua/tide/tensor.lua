-- The tensor type as Lua sees it: methods, operators, subscripts and the two fields.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local subscript = require "tide.ops.subscript"
local trace = require "tide.trace"
local watch = require "tide.watch"

local FIELDS = {grad = true, requires_grad = true}

---@param x tide.Tensor
---@param grad any
local function set_grad(x, grad)
  local node = autograd.node_of(x)
  if not (node and node.leaf) then
    if grad ~= nil then
      check.fail("grad: only a tensor that was given requires_grad keeps a gradient")
    end
    return
  elseif grad ~= nil then
    local fits = native.is_tensor(grad) and native.same_shape(grad, x)
    check.that(fits, "grad", "the value", "nil or a tensor of shape " .. check.shape_text(x:shape()), grad)
    grad = native.kernels.clone(grad, dtypes.accumulator[x:dtype()], x:device()) -- backward adds to it in place
    if watch.read(node, "grad") then -- captured graphs and optimisers hold its memory
      native.kernels.copy(grad, node.grad)
      return
    end
  end
  watch.write(node, "grad", grad)
end

---Stands for `<`, `<=`, `>` and `>=`.
local function refuse_comparison()
  check.fail("compare: < and > can give only true or false; %s", check.HOW_TO_COMPARE)
end

---Fills in the metatable that all tensors share.
---@param methods table<string, function>
return function(methods)
  local metatable = native.metatable

  ---@param key string
  local function refuse_field(key)
    if key == "view" then -- PyTorch's name
      check.fail("tensor: unknown field 'view'; did you mean 'reshape'?")
    end
    local names = check.sorted_keys(methods)
    for field in pairs(FIELDS) do
      names[#names + 1] = field
    end
    native.raise_unknown("tensor", "field", key, names)
  end

  ---@param x tide.Tensor
  ---@param key any a method, a field or a subscript
  ---@return any
  function metatable.__index(x, key)
    local method = methods[key]
    if method then
      return method
    elseif trace.is_value(key) then
      return trace.subscript(x, key)
    elseif type(key) ~= "string" then
      return subscript.read(x, key)
    elseif not FIELDS[key] then
      refuse_field(key)
    end
    local node = autograd.node_of(x)
    if key == "requires_grad" then
      return node ~= nil
    end
    return node and node.leaf and watch.read(node, "grad")
  end

  ---@param x tide.Tensor
  ---@param key any a field or a subscript
  ---@param value any
  function metatable.__newindex(x, key, value)
    if type(key) ~= "string" then
      subscript.write(x, key, value)
    elseif key == "requires_grad" then
      autograd.set_requires_grad(x, value)
    elseif key == "grad" then
      set_grad(x, value)
    else
      check.fail("tensor: cannot set '%s'; a tensor's only fields are grad and requires_grad", key)
    end
  end

  for _, name in ipairs {"add", "sub", "mul", "div", "mod", "pow"} do
    metatable["__" .. name] = methods[name]
  end
  metatable.__unm, metatable.__lt, metatable.__le = methods.neg, refuse_comparison, refuse_comparison

  ---@param x tide.Tensor
  ---@return integer
  function metatable.__len(x)
    return x:size(1)
  end

  ---@param x tide.Tensor
  ---@return string
  function metatable.__tostring(x)
    return require("tide.format")(x)
  end

  ---@param a any
  ---@param b any
  ---@return string
  function metatable.__concat(a, b)
    return tostring(a) .. tostring(b)
  end
end
