-- Files of JSON records.
local files = require "tide.files"
local native = require "tide.native"
local text_file = require "tide.data.text_file"

---Calls `use` with each record of a file of JSON lines, or of one JSON list, and with where it is.
---@param name string the function
---@param path string
---@param use fun(record: any, place: string)
return function(name, path, use)
  local refuse, list = files.refuser(name, path), nil
  local is_first = true
  text_file.each_line(name, path, function(line, number)
    line = line:gsub("^\239\187\191", "") -- each file that was joined brings its own
    list = list or is_first and line:find("^%s*%[") and {("\n"):rep(number - 1)}
    if list then
      list[#list + 1] = line .. "\n"
    elseif line:find("%S") then
      local record, problem = native.json_decode(line, "ordered")
      if problem then
        refuse("line %d is not one whole JSON object: %s", number, problem)
      end
      is_first = false
      use(record, "line " .. number)
    end
  end)
  local records, problem = native.json_decode(list and table.concat(list) or "[]", "ordered")
  for number, record in ipairs(records or refuse("it is neither JSON lines nor one JSON list: %s", problem)) do
    use(record, "entry " .. number)
  end
end
