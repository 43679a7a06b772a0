-- Numeric flags for a script's argparse parser.
local flags = {}

local KINDS = {
  count = {"an integer of at least 1", function(n) return n >= 1 and n % 1 == 0 end},
  whole = {"an integer of at least 0", function(n) return n % 1 == 0 end},
  positive = {"above 0", function(n) return n > 0 end},
  amount = {"a number of at least 0", function() return true end},
  share = {"from 0 to 1", function(n) return n <= 1 end},
}

---Adds the option `--name`, whose value is a number from 0 to 2^53.
---@param parser argparse.Parser
---@param name string
---@param kind "count"|"whole"|"positive"|"amount"|"share"
---@param default? number
---@param description? string
function flags.number(parser, name, kind, default, description)
  local expected, accepts = unpack(KINDS[kind])
  parser:option("--" .. name, description, default and tostring(default), function(word)
    local value = tonumber(word)
    if value and value >= 0 and value <= 2 ^ 53 and accepts(value) then
      return value
    end
    return nil, ("--%s must be %s, got '%s'"):format(name, expected, word)
  end)
end

return flags
