-- What stops a template: a fault, or too much work, depth or memory. Work is counted, not timed, so that a template is
-- stopped at the same place on every machine. One runs at a time, as it cannot call out.
local limits = {line = 1, MAX_TEXT_BYTES = 2 ^ 26}

local MAX_WORK, MAX_DEPTH, MAX_KIB, WORK_BETWEEN_CHECKS = 5e7, 1000, 2 ^ 18, 2 ^ 14
local work, depth, next_check, first_kib, collect_at = 0, 0, 0, 0, 0

---@class tide.TemplateFault
---@field message string
---@field line integer

function limits.start()
  work, depth, next_check, first_kib, limits.line = 0, 0, 0, collectgarbage "count", 1
  collect_at = first_kib + MAX_KIB
end

---@param message string a format
---@param ... any
---@return any # never
function limits.fail(message, ...)
  error({message = message:format(...), line = limits.line}, 0)
end

---Counts work before it is done. A unit is about one token of an expression, or one item of a list.
---@param units number
function limits.spend(units)
  work = work + units
  if work < next_check then
    return
  elseif work > MAX_WORK then
    limits.fail("it takes too long")
  elseif collectgarbage "count" > collect_at then
    collectgarbage()
    if collectgarbage "count" > first_kib + MAX_KIB / 2 then
      limits.fail("it takes too much memory")
    end
  end
  next_check = work + WORK_BETWEEN_CHECKS
end

---Comes before a string is made.
---@param bytes number
function limits.reserve(bytes)
  if bytes > limits.MAX_TEXT_BYTES then
    limits.fail("it makes a text of more than %d MiB", limits.MAX_TEXT_BYTES / 2 ^ 20)
  end
  limits.spend(1 + bytes / 64)
end

---Comes before a list is made.
---@param count number
function limits.reserve_items(count)
  if count > limits.MAX_TEXT_BYTES / 16 then
    limits.fail("it makes a list of more than %d items", limits.MAX_TEXT_BYTES / 16)
  end
  limits.spend(8 + 4 * count)
end

---@param parts string[]
---@param separator? string
---@return string
function limits.join(parts, separator)
  local bytes = #parts * #(separator or "")
  for _, part in ipairs(parts) do
    bytes = bytes + #part
  end
  limits.reserve(bytes)
  return table.concat(parts, separator)
end

function limits.enter()
  depth = depth + 1
  if depth > MAX_DEPTH then
    limits.fail("it is nested too deeply")
  end
end

---@generic T
---@param result T
---@return T result
function limits.leave(result)
  depth = depth - 1
  return result
end

return limits
