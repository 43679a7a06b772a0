-- A family's table of names: which stored tensors hold each parameter.
--
-- A key is the path of a parameter, or of a layer for all of its parameters, with * for a block's number. A part of a
-- block may go by its class in place of its field, as in "blocks.*.Experts.down", and such a key comes first. What has
-- no key is stored under its own path, and so is a layer that only shares its field's name with one that joins
-- projections, as the `gate_up` of experts does.
local check = require "tide.check"

---A stored tensor, as a view of the parameter that it holds.
---@class tide.StoredPart
---@field name string
---@field view tide.Tensor
---@field shape? integer[] that of the stored tensor, if it is the view reshaped
---@field transposed? boolean

---A name; or the names of the projections that a Linear joins, whose rows its `sizes` give, with `transposed` or a
---`view` if they are stored another way; or a function that gives the parts, told on loading which names exist.
---@alias tide.NameRule string|table|fun(tensor: tide.Tensor, has?: fun(name: string): boolean): tide.StoredPart[]

local names = {}

-- What stands for the family's prefix in a model that also has a tower for images or sound.
local TEXT_PREFIXES = {"model.language_model.", "model.text_model.", "language_model.model.", "language_model."}

---@param name string of a stored tensor
---@param own string the family's prefix
---@return string # less its prefix, which folders differ in
---@return boolean # whether that marks a text model among towers
function names.short(name, own)
  for i = 1, #TEXT_PREFIXES + 1 do
    local prefix = TEXT_PREFIXES[i] or own
    if name:sub(1, #prefix) == prefix then
      return name:sub(#prefix + 1), TEXT_PREFIXES[i] ~= nil
    end
  end
  return name, false
end

---@param model tide.Module
---@param path string
---@return any
function names.member(model, path)
  local found = model ---@type any
  for key in path:gmatch("[^.]+") do
    found = type(found) == "table" and (found[key] or found[tonumber(key)]) or nil
  end
  return found
end

---@param model tide.Module
---@param path string of a parameter
---@return string[] # the keys that it goes by
local function spellings(model, path)
  local block, part, rest = path:match("^blocks%.(%d+)%.([^.]+)(.*)")
  local all = {}
  local class = block and rest ~= "" and getmetatable(names.member(model, ("blocks.%s.%s"):format(block, part)))
  while class and rawget(class, "class_name") do
    all[#all + 1], class = "blocks.*." .. class.class_name .. rest, getmetatable(class).__index
  end
  all[#all + 1] = block and "blocks.*." .. part .. rest or path
  return all
end

---@param rule any a name, or a table of them
---@param sizes? integer[]
---@param tensor tide.Tensor
---@param path string
---@return tide.StoredPart[]
local function joined(rule, sizes, tensor, path)
  rule = type(rule) == "string" and {rule} or rule
  local parts, pieces = {}, {tensor}
  if rule[2] then
    if not sizes then
      check.fail("models: %s is stored as %d tensors, so its layer must have their rows as `sizes`", path, #rule)
    end
    pieces = tensor:split(sizes --[[@as integer[] ]], 1)
  end
  for i, piece in ipairs(pieces) do
    local transposed = rule.transposed and piece:rank() == 2 or nil
    local view = transposed and piece:transpose() or rule.view and rule.view(piece) or piece
    parts[i] = {name = rule[i], view = view, transposed = transposed}
  end
  return parts
end

---@param family tide.Family
---@param model tide.Module
---@param path string of a parameter or a buffer
---@param tensor tide.Tensor of its shape
---@param has? fun(name: string): any whether the folder being read has a tensor
---@return tide.StoredPart[]
function names.parts(family, model, path, tensor, has)
  local number, layer_path = tostring((path:match("^blocks%.(%d+)%.") or 1) - 1), path:match("^(.*)%.") or ""
  for _, key in ipairs(spellings(model, path)) do
    local layer, field = key:match("^(.*)(%.[^.]*)$")
    local rule, suffix = family.names[key] or family.names[layer], family.names[key] and "" or field
    local sizes = names.member(model, layer_path).sizes
    local fits = sizes or type(rule) ~= "table" or not rule[2]
    if rule and (fits or (family.given_names or {})[suffix == "" and key or layer]) then
      local parts = type(rule) == "function" and rule(tensor, has and function(name)
        return has((name:gsub("%*", number))) ~= nil
      end) or joined(rule, sizes, tensor, path)
      for _, part in ipairs(parts) do
        part.name = part.name:gsub("%*", number) .. suffix
      end
      return parts
    end
  end
  return {{name = family.prefix .. path, view = tensor}}
end

---The rule for a CausalConv1d's weight, which PyTorch keeps as [channels,1,width].
---@param name string
---@return tide.NameRule
function names.filters(name)
  return {name, view = function(weight) return weight:unsqueeze(2) end}
end

---The rule for a tensor of an nn.Experts, which may be stored whole, or with a Linear for each expert.
---@param whole string
---@param each string[] with %d for the expert's number; they share the rows equally
---@param saved "whole"|"each"
---@return tide.NameRule
function names.experts(whole, each, saved)
  return function(tensor, has)
    local last = each[1]:format(#tensor - 1)
    if has and has(whole) or saved == "whole" and not (has and has(each[1]:format(0))) then
      return {{name = whole, view = tensor}}
    elseif has and not has(last) then -- at once, as config.json may ask for any number
      return {{name = last, view = tensor}}
    end
    local parts = {}
    for expert, weight in ipairs(tensor:unbind()) do
      for i, view in ipairs(weight:split(#weight / #each)) do
        parts[#parts + 1] = {name = each[i]:format(expert - 1), view = view}
      end
    end
    return parts
  end
end

return names
