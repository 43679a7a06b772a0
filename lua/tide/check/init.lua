-- All the checks, in one table.
local util = require "tide.util"

---@type tide.check
local check = util.merged(require "tide.check.arguments", require "tide.check.methods", require "tide.check.options",
  (require "tide.check.uncaught"))

return check
