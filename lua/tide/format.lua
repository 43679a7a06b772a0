-- Tensors as text.
local dtypes = require "tide.dtypes"
local native = require "tide.native"

local kernels = native.kernels

local MOST_SHOWN, EDGE, LINE_WIDTH = 1000, 3, 100

---@param x tide.Tensor
---@return tide.Tensor # only the ends of its long dimensions, if it is large
---@return boolean[] cut by dimension
local function abridged(x)
  local cut, large = {}, x:numel() > MOST_SHOWN
  local edge = x:rank() > 3 and 1 or EDGE
  ---@param part tide.Tensor
  ---@param dim integer the first that is yet to be cut
  ---@return tide.Tensor
  local function ends(part, dim) -- views all the way down, so that nothing large is copied
    if dim > part:rank() then
      return part
    end
    cut[dim] = large and part:size(dim) > 2 * edge
    if not cut[dim] then
      return ends(part, dim + 1)
    end
    local first, last = kernels.narrow(part, dim, 1, edge), kernels.narrow(part, dim, -edge, edge)
    return kernels.cat({ends(first, dim + 1), ends(last, dim + 1)}, dim)
  end
  return ends(x, 1), cut
end

---One format for all, so that columns line up.
---@param values (number|boolean)[]
---@param floating boolean
---@return string[] # of equal length
local function numerals(values, floating)
  local least, most, whole = math.huge, 0, true
  for _, value in ipairs(floating and values or {}) do
    local size = math.abs(value --[[@as number]])
    if size > 0 and size < math.huge then
      least, most, whole = math.min(least, size), math.max(most, size), whole and size % 1 == 0
    end
  end
  local format = (most >= 1e8 or least < 1e-4) and "%.4e" or whole and "%.0f" or "%.4f"
  local texts, width = {}, 0
  for i, value in ipairs(values) do
    texts[i] = type(value) == "boolean" and tostring(value) or value ~= value and "nan" or format:format(value)
    width = math.max(width, #texts[i])
  end
  for i, text in ipairs(texts) do
    texts[i] = (" "):rep(width - #text) .. text
  end
  return texts
end

---@param take fun(): string gives the next element
---@param shape integer[]
---@param cut boolean[]
---@param dim integer
---@return string
local function nested(take, shape, cut, dim)
  if dim > #shape then
    return take()
  end
  local items, line = {}, 0
  for i = 1, shape[dim] do
    items[#items + 1] = nested(take, shape, cut, dim + 1)
    if cut[dim] and i == shape[dim] / 2 then
      items[#items + 1] = "..."
    end
  end
  for i = 2, #items do
    line = line + #items[i - 1] + 2
    local separator = ", "
    if dim < #shape or dim + line + #items[i] > LINE_WIDTH then
      separator = "," .. ("\n"):rep(#shape - dim > 1 and 2 or 1) .. (" "):rep(dim)
      line = 0
    end
    items[i - 1] = items[i - 1] .. separator
  end
  return "{" .. table.concat(items) .. "}"
end

---@param x tide.Tensor
---@return string # its values, then its dtype, shape and device
return function(x)
  local about = ("%s [%s] %s"):format(x:dtype(), table.concat(x:shape(), ","), x:device())
  if x.requires_grad then
    about = about .. ", requires grad"
  end
  if x:numel() == 0 or native.inside_capture() then
    return (x:numel() == 0 and "{}" or "{...}") .. "  " .. about
  end
  local shown, cut = abridged(x)
  local texts, taken = numerals(kernels.reshape(shown, {-1}):totable(), dtypes.accumulator[x:dtype()] ~= nil), 0
  local text = nested(function()
    taken = taken + 1
    return texts[taken]
  end, shown:shape(), cut, 1)
  return text .. (text:find("\n") and "\n" or "  ") .. about
end
