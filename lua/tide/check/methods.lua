-- The check of `self`.
local arguments = require "tide.check.arguments"
local native = require "tide.native"

---@class tide.check
local check = {}

---The method behind each function that `methods` has made, for help.
---@type table<function, function>
check.unwrapped = {}

---Makes the methods that a class has so far refuse any other `self`, as they get when called with a dot.
---@param class table
---@param noun string what an instance is
---@param is_instance? fun(value: any): boolean by default, whether the class is its metatable
function check.methods(class, noun, is_instance)
  for name, method in pairs(class) do
    if type(method) == "function" and not name:find("^__") and debug.getlocal(method, 1) == "self" then
      class[name] = function(self, ...)
        if not (getmetatable(self) == class or is_instance and is_instance(self)) then
          arguments.fail("%s: self must be %s, got %s (methods take a colon, as in :%s())", name, noun,
            native.describe(self), name)
        end
        return method(self, ...)
      end
      check.unwrapped[class[name]] = method
    end
  end
end

return check
