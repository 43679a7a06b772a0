-- Functions that a template calls, each declared by a signature such as "split(sep, maxsplit)".
local limits = require "tide.template.limits"

---It takes what it acts on, and the arguments by position and, as a dict, by name.
---@alias tide.TemplateBuiltin fun(value: any, arguments: tide.TemplateValue[], named: tide.TemplateObject): any

local builtins = {}

---@param name string the function
---@param parameters string[]
---@param arguments tide.TemplateValue[]
---@param named tide.TemplateObject
---@return tide.TemplateValue[] # for each parameter, its argument or nil
function builtins.bind(name, parameters, arguments, named)
  if #arguments > #parameters then
    limits.fail("%.60s takes at most %d arguments", name, #parameters)
  end
  limits.spend(8 + #parameters)
  local bound, used = table.move(arguments, 1, #arguments, 1, {}), 0
  for i = #arguments + 1, #parameters do
    bound[i] = named.fields[parameters[i]]
    used = used + (bound[i] == nil and 0 or 1)
  end
  return used == #named.items and bound or limits.fail("%.60s has an unknown or repeated argument", name)
end

---A parameter that ends in `!` is required. With `...`, the function is a tide.TemplateBuiltin as it stands.
---@param declared table<string, function> by signature, where `|` separates names
---@return table<string, tide.TemplateBuiltin> # by name
function builtins.declare(declared)
  local by_name = {}
  for signature, fn in pairs(declared) do
    local names, list = signature:match("^([^(]*)(.*)")
    local parameters, required = {}, select(2, list:gsub("!", ""))
    for parameter in list:gmatch("[%w_]+") do
      parameters[#parameters + 1] = parameter
    end
    for name in names:gmatch("[^|]+") do
      by_name[name] = list == "(...)" and fn or function(value, arguments, named)
        local bound = builtins.bind(name, parameters, arguments, named)
        for i = 1, required do
          local _ = bound[i] == nil and limits.fail("%s needs the argument %s", name, parameters[i])
        end
        return fn(value, unpack(bound, 1, #parameters))
      end
    end
  end
  return by_name
end

return builtins
