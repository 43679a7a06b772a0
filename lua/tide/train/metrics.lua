-- A run's figures, as one JSON object a line.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local util = require "tide.util"

---@class tide.train
local train = {}

local VERSION = 1

---Opens a file of JSON lines for a run that has done `done` steps. Lines of later steps are dropped, since those steps
---will be run again, and so is a last line that was cut short. Of many ranks, only rank 0 writes.
---Example:
---    local log = tide.train.metrics("metrics.jsonl", 0)
---    log {step = 1, loss = 4.2}
---@param path string
---@param done integer
---@return fun(record: table) # adds a line, which must have a `step`, and flushes it
function train.metrics(path, done)
  files.check_path("metrics", path)
  check.integer("metrics", "done", done, 0)
  if native.join_ranks() > 0 then
    return function() end
  end
  local kept = {}
  for line, ending in (files.exists(path) and files.read_text("metrics", path) or ""):gmatch("([^\r\n]+)([\r\n]?)") do
    local record = native.json_decode(line)
    local step = json.is_object(record) and tonumber(record.step)
    if step and step <= done or not step and ending ~= "" then
      kept[#kept + 1] = line .. "\n"
    end
  end
  files.replace("metrics", path, table.concat(kept))
  return function(record)
    check.that(type(record) == "table", "metrics", "a record", "a table", record)
    check.integer("metrics", "a record's step", record.step, 0)
    files.append("metrics", path, json.encode("metrics", util.merged({version = VERSION}, record)) .. "\n")
  end
end

return train
