-- What tide.bench measures, as text, as files, and against an earlier run.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local report = require "tide.report"

local FORMAT, VERSION = "tide.bench", 1

local results = {}

---@class tide.BenchResult
---@field name? string in a sweep, the point, such as "n=64 width=8"
---@field point? table<string, number|string|boolean>
---@field contender? string
---@field error? string why it could not be timed; the fields below are then nil
---@field seconds? number the median for one call
---@field min? number
---@field max? number
---@field spread? number the samples' interquartile range, as a share of the median
---@field samples? integer
---@field calls? integer in each sample
---@field mode? string
---@field flush? boolean
---@field device? tide.Device
---@field tflops? number
---@field gbps? number
---@field matmul_share? number tflops over the device's measured matmul rate
---@field copy_share? number gbps over its measured copy bandwidth
local Result = {}
results.Result = Result

---@param result tide.BenchResult
---@return string # such as "n=64: fused"
local function label(result)
  return (result.name or "") .. (result.contender and (result.name and ": " or "") .. result.contender or "")
end

---@param rate? number
---@param unit string
---@param share? number
---@param limit string
---@return string?
local function rate_text(rate, unit, share, limit)
  return rate and ("%.4g %s%s"):format(rate, unit, share and (" (%.0f%% of %s)"):format(100 * share, limit) or "")
end

---@param result tide.BenchResult
---@return string
local function rates(result)
  local parts = {rate_text(result.tflops, "TFLOP/s", result.matmul_share, "matmul")}
  parts[#parts + 1] = rate_text(result.gbps, "GB/s", result.copy_share, "copy")
  return table.concat(parts, ", ")
end

---@return string
function Result:__tostring()
  local title, speeds = label(self), rates(self)
  local text = self.error and "failed: " .. self.error
    or ("%s, spread %.1f%%%s (median of %d x %d calls on %s, by %s%s)"):format(report.duration(self.seconds),
      100 * self.spread, speeds == "" and "" or ", " .. speeds, self.samples or 0,
      self.calls or 0, self.device, self.mode, self.flush and ", cache flushed" or "")
  return report.plain(title == "" and text or title .. ": " .. text)
end

---@class tide.BenchRun
---@field results tide.BenchResult[]
---@field machine {card: string, driver: string?, cuda: string?, tide: string}
local Run = {}
Run.__index = Run
results.Run = Run

---Gathers results into a run, which prints as a table, and can be saved and compared.
---@param list tide.BenchResult[] give each a `name`, by which runs are compared
---@return tide.BenchRun
function results.collect(list)
  check.that(type(list) == "table", "collect", "the results", "a list", list)
  check.list("collect", "the results", list)
  local machine = {card = "CPU", tide = native.version}
  for _, result in ipairs(list) do
    check.that(getmetatable(result) == Result, "collect", "each result", "from tide.bench", result)
    if result.device == "cuda" and not machine.cuda then
      local found, version = pcall(files.read_text, "collect", "/proc/driver/nvidia/version")
      machine.card, machine.cuda = assert(native.gpu()).name, native.cuda_version()
      machine.driver = found and version:match("^[^\n]- (%d+%.[%d.]+) ") or nil
    end
  end
  return setmetatable({results = list, machine = machine}, Run)
end

---Reads a run that `save_json` wrote.
---@param path string
---@return tide.BenchRun
function results.load(path)
  local saved, refuse = json.read("bench", path), files.refuser("bench", path)
  if saved.format == FORMAT and saved.version ~= VERSION then
    refuse("it has version %s of the format, and this tide reads version %d", native.describe(saved.version), VERSION)
  elseif saved.format ~= FORMAT or not json.is_array(saved.results) or not json.is_object(saved.machine) then
    refuse("it is not a run that tide.bench saved")
  end
  for i, result in ipairs(saved.results) do
    local types = {name = "string", contender = "string", error = "string", point = "table", tflops = "number",
      gbps = "number", matmul_share = "number", copy_share = "number", seconds = "number",
      samples = "number", calls = "number"}
    local ok = json.is_object(result) and (result.error or type(result.seconds) == "number" and result.seconds >= 0
      and type(result.spread) == "number")
    for key, kind in pairs(types) do
      ok = ok and (result[key] == nil or type(result[key]) == kind)
    end
    if not ok then
      refuse("result %d is damaged", i)
    end
    setmetatable(result, Result)
  end
  return setmetatable({results = saved.results, machine = saved.machine}, Run)
end

---The results as `print` shows them. In a sweep, each time is also given as a multiple of the best at its point.
---@return string
function Run:table()
  local rows, best, machine = {{"case", "median", "spread", "", ""}}, {}, self.machine
  for _, result in ipairs(self.results) do
    if result.contender and result.seconds then
      best[result.name or ""] = math.min(best[result.name or ""] or math.huge, result.seconds)
    end
  end
  for i, result in ipairs(self.results) do
    local least = result.contender and best[result.name or ""] or 0
    rows[i + 1] = result.error and {label(result), "failed", "", "", result.error} or {
      label(result), report.duration(result.seconds), ("%.1f%%"):format(100 * result.spread),
      least > 0 and ("%.2fx"):format(result.seconds / least) or "", rates(result),
    }
  end
  local heading = ("%s%s, tide %s"):format(machine.card, machine.cuda and ", CUDA " .. machine.cuda or "", machine.tide)
  return report.plain(heading) .. "\n" .. report.table(rows, "lrrrl")
end

---@param value any
---@return string # a field that a spreadsheet reads as the same number or text, and never as a formula
local function csv_field(value)
  if type(value) ~= "string" then
    return value == nil and "" or tostring(value)
  end
  local text = (value:find("^%s*[=+%-@]") or value:find("^[\t\r]")) and "'" .. value or value
  return text:find('[",;%c]') and '"' .. text:gsub('"', '""') .. '"' or text
end

local COLUMNS = {"name", "contender", "seconds", "min", "max", "spread", "tflops", "matmul_share", "gbps", "copy_share",
  "samples", "calls", "mode", "flush", "error", "card", "driver", "cuda", "tide", "version"}

---Writes one row for each result, with the card and versions in every row, and then a column for each grid parameter.
---@param path string
function Run:save_csv(path)
  local parameters, columns, lines = {}, {unpack(COLUMNS)}, {}
  for _, result in ipairs(self.results) do
    for key in pairs(result.point or {}) do
      parameters[key] = true
    end
  end
  for _, key in ipairs(check.sorted_keys(parameters)) do
    columns[#columns + 1] = "point." .. key
  end
  for i = 0, #self.results do
    local result, fields = self.results[i], {}
    for at, key in ipairs(columns) do
      local holder = result and (at > #COLUMNS and (result.point or {}) or self.machine[key] and self.machine or result)
      fields[at] = csv_field(not result and key or key == "version" and VERSION or holder[key:gsub("^point%.", "")])
    end
    lines[i + 1] = table.concat(fields, ",") .. "\r\n"
  end
  files.replace("save_csv", path, table.concat(lines))
end

---Writes the results with the card and versions, for `tide.bench.load` and `compare`.
---@param path string
function Run:save_json(path)
  local saved = {format = FORMAT, version = VERSION, machine = self.machine, results = json.array(self.results)}
  files.replace("save_json", path, json.encode("save_json", saved) .. "\n")
end

---@class tide.BenchComparison
---@field ok boolean false if there is a regression, or the runs have no timed case in common
---@field regressions string[] the cases that are slower by more than the tolerance and the spread, or that now fail
---@field missing string[] the saved cases that this run lacks
---@field text string what `print` shows
local Comparison = {
  __tostring = function(self)
    return self.text
  end,
}

---@param run tide.BenchRun
---@return table<string, tide.BenchResult> by_label
---@return string[] labels in order; one that recurs is numbered
local function labelled(run)
  local by_label, labels, uses = {}, {}, {}
  for i, result in ipairs(run.results) do
    local text = label(result)
    uses[text] = (uses[text] or 0) + 1
    labels[i] = uses[text] == 1 and text ~= "" and text or ("%s #%d"):format(text, uses[text])
    by_label[labels[i]] = result
  end
  return by_label, labels
end

local check_options = check.options "Run:compare"

---Compares each case with the one of the same name in an earlier run. The result prints itself, and its `ok` is false
---on a regression: a case that fails, or is slower by more than both the tolerance and the `spread` of either run.
---
---Options: `tolerance` (default 0.05), the share by which a case may be slower.
---@param saved string|tide.BenchRun a file from `save_json`, or a run
---@param options? {tolerance: number?}
---@return tide.BenchComparison
function Run:compare(saved, options)
  local tolerance = check.number("compare", "tolerance", check_options("compare", options).tolerance or 0.05, 0)
  saved = type(saved) == "string" and results.load(saved) or saved
  check.that(getmetatable(saved) == Run, "compare", "saved", "a run or a file's name", saved)
  ---@cast saved tide.BenchRun
  local before, old_labels = labelled(saved)
  local now, labels = labelled(self)
  local rows, regressions, missing, compared = {{"case", "before", "now", "change", ""}}, {}, {}, 0
  for _, case in ipairs(labels) do
    local old, new = before[case], now[case]
    local row = {case, "", new.error and "failed" or report.duration(new.seconds), "", old and "" or "new"}
    row[2] = old and (old.error and "failed" or report.duration(old.seconds)) or ""
    if old and not old.error then
      compared = compared + 1
      row[4] = not new.error and old.seconds > 0 and ("%+.1f%%"):format(100 * (new.seconds / old.seconds - 1)) or ""
      if new.error or new.seconds > old.seconds * (1 + math.max(tolerance, old.spread, new.spread)) then
        regressions[#regressions + 1], row[5] = case, "REGRESSION "
      elseif new.seconds > old.seconds * (1 + tolerance) then
        row[5] = ("within the spread of %.1f%% "):format(100 * math.max(old.spread, new.spread))
      end
      row[5] = row[5] .. (new.error or (new.mode ~= old.mode or new.flush ~= old.flush) and "timed another way" or "")
    end
    rows[#rows + 1] = row
  end
  for _, case in ipairs(old_labels) do
    if not now[case] then
      missing[#missing + 1], rows[#rows + 1] = case, {case, "", "", "", "missing from this run"}
    end
  end
  local lines = {report.table(rows, "lrrrl")}
  for _, key in ipairs {"card", "driver", "cuda", "tide"} do
    if saved.machine[key] ~= self.machine[key] then
      lines[#lines + 1] = report.plain(("%s differs: it was %s, and is %s"):format(key, saved.machine[key] or "unknown",
        self.machine[key] or "unknown"))
    end
  end
  lines[#lines + 1] = compared == 0 and "the runs have no timed case in common"
    or ("%d of %d cases regressed by more than %g%%; %d missing"):format(#regressions, compared, 100 * tolerance,
      #missing)
  local comparison = {ok = compared > 0 and not regressions[1], regressions = regressions, missing = missing}
  comparison.text = table.concat(lines, "\n")
  return setmetatable(comparison, Comparison)
end

check.methods(Run, "a run of tide.bench")
Run.__tostring = Run.table

return results
