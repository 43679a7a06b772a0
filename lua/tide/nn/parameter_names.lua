-- The names that key an optimiser's state. A parameter has one in each module that holds it, and an optimiser gets only
-- lists, so each list from `parameters()` is remembered with its names.
local check = require "tide.check"

local parameter_names = {}

---@type table<tide.Tensor[], table<tide.Tensor, string>>
local by_list = setmetatable({}, {__mode = "k"})
---@type table<tide.Tensor, string> in the outermost module that has listed it, for lists that the user puts together
local outermost = setmetatable({}, {__mode = "k"})

---@param name string
---@param part string
---@return boolean # whether `part` could be the same parameter's name in a submodule
local function ends_with(name, part)
  return name:sub(-#part - 1) == "." .. part
end

---@param named fun(): string?, tide.Tensor
---@return tide.Tensor[]
function parameter_names.list(named)
  local list, names = {}, {}
  for name, parameter in named do
    list[#list + 1], names[parameter] = parameter, name
    outermost[parameter] = ends_with(outermost[parameter] or "", name) and outermost[parameter] or name
  end
  by_list[list] = names
  return list
end

---@param list tide.Tensor[]
---@param at integer
---@return string # that of an entry, or its place if no module has listed it
function parameter_names.of(list, at)
  return by_list[list] and by_list[list][list[at]] or outermost[list[at]] or tostring(at)
end

---Checkpoints of version 1 may name a parameter as a module inside or around its own does, with a ' for each earlier
---parameter of that name.
---@param optimizer any
---@param saved table<string, tide.Tensor>
---@param prefix string what the keys of the optimiser's state start with
---@return table<string, tide.Tensor> # the same tensors, under the optimiser's own names
function parameter_names.migrated(optimizer, saved, prefix)
  local own, unclaimed, missing, renames, migrated = rawget(optimizer, "names") or {}, {}, {}, {}, {}
  local pattern = "^" .. prefix:gsub("%.", "%%.") .. "(.*)(%..*)"
  for key in pairs(saved) do
    unclaimed[tostring(key):match(pattern) or ""] = true
  end
  for _, parameter in ipairs(next(own) and optimizer.parameters or {}) do
    missing[#missing + 1] = parameter.requires_grad and not unclaimed[own[parameter]] and own[parameter] or nil
    unclaimed[own[parameter]] = nil
  end
  for _, name in ipairs(missing) do
    local best, new = nil, name:gsub("'+$", "")
    for _, candidate in ipairs(check.sorted_keys(unclaimed)) do
      local old = candidate:gsub("'+$", "")
      if (ends_with(new, old) or ends_with(old, new)) and (not best or ends_with(old, (best:gsub("'+$", "")))) then
        best = candidate
      end
    end
    if best then
      renames[best], unclaimed[best] = name, nil
    end
  end
  for key, tensor in pairs(saved) do
    local name, slot = tostring(key):match(pattern)
    migrated[renames[name] and prefix .. renames[name] .. slot or key] = tensor
  end
  return migrated
end

return parameter_names
