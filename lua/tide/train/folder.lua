-- The folder of a `tide.train.run`: its metrics, and its latest, last few and best checkpoints. A symbolic link there
-- is replaced, not written through, as it may lead to the files of the run that this one branched from.
local files = require "tide.files"
local native = require "tide.native"
local safetensors = require "tide.safetensors"
local tide = require "tide"
local util = require "tide.util"

---@class tide.RunFolder
---@field latest string the path of the checkpoint that a run goes on from
---@field notes {tokens: integer, seconds: number, kept: integer[]?} `kept` has the steps of the numbered checkpoints
---@field package best string
---@field package best_loss number
---@field package run tide.RunOptions
---@field package parts tide.CheckpointParts
local Folder = {}
Folder.__index = Folder

---@param run tide.RunOptions
---@return tide.RunFolder
function Folder.new(run)
  return setmetatable({
    run = run, parts = {model = run.model, optimizer = run.optimizer, loader = run.loader},
    latest = run.out .. "/checkpoint.safetensors", best = run.out .. "/best.safetensors",
    notes = {tokens = 0, seconds = 0}, best_loss = math.huge,
  }, Folder)
end

---@param path string
---@return number # what that checkpoint notes, or infinity
local function validation_loss_in(path)
  local _, metadata = files.reading("run", path, safetensors.read_header)
  local notes = native.json_decode(tostring(metadata.notes))
  return type(notes) == "table" and tonumber(notes.validation_loss) or math.huge
end

---Loads the latest checkpoint, if there is one.
---@return integer? # the steps done
function Folder:resume()
  if tide.dist.all_reduce(files.exists(self.latest) and 1 or 0) == 0 then -- a rank that cannot see it will say so
    return nil
  end
  -- The best may be of a later step than the latest, so only its own file knows its loss.
  local has_best = self.run.keep_best and tide.dist.rank() == 0 and files.exists(self.best)
  self.best_loss = tide.dist.broadcast(has_best and validation_loss_in(self.best) or math.huge)
  local ok, done, notes = pcall(tide.train.load, self.latest, self.parts)
  if not ok then
    error(tostring(done):find("load: cannot read") and done .. "; to start anew, give another out folder" or done, 0)
  end
  notes.tokens, notes.seconds = tonumber(notes.tokens) or 0, tonumber(notes.seconds) or 0
  self.notes, notes.validation_loss = notes, nil -- which a copy of the best has
  return done
end

---@param done integer steps
---@return fun(record: table) # as from `tide.train.metrics`
function Folder:metrics(done)
  local path = self.run.out .. "/metrics.jsonl"
  if tide.dist.rank() == 0 and native.read_link(path) and files.exists(path) then
    files.replace_together("run", self.run.out, {["metrics.jsonl"] = files.read_text("run", path)})
  end
  return tide.train.metrics(path, done)
end

---@package
---@param path string
---@param step integer
---@param notes table
function Folder:write(path, step, notes)
  local target = tide.dist.rank() == 0 and not files.discards and native.read_link(path) and path .. ".new" or path
  tide.train.save(target, self.parts, {step = step, notes = notes, skip_frozen = self.run.skip_frozen})
  if target ~= path then
    assert(os.rename(target, path))
  end
end

---@package
---@param step integer
---@return string
function Folder:numbered(step)
  return ("%s/checkpoint-%d.safetensors"):format(self.run.out, step)
end

---Saves the latest checkpoint. With `keep`, it also saves a numbered one, and then removes the oldest that it made.
---@param step integer
function Folder:save(step)
  if not self.run.keep then
    self:write(self.latest, step, self.notes)
    return
  end
  local kept = {}
  for _, earlier in ipairs(type(self.notes.kept) == "table" and self.notes.kept or {}) do
    kept[#kept + 1] = type(earlier) == "number" and earlier < step and earlier or nil
  end
  kept[#kept + 1], self.notes.kept = step, kept
  self:write(self.latest, step, self.notes)
  self:write(self:numbered(step), step, self.notes) -- not a link, which would share any damage to the latest
  while #kept > self.run.keep do
    local oldest = table.remove(kept, 1)
    if tide.dist.rank() == 0 and not files.discards then
      os.remove(self:numbered(oldest))
    end
  end
end

---With `keep_best`, saves a checkpoint if no earlier loss was as low.
---@param step integer
---@param validation_loss number
function Folder:save_if_best(step, validation_loss)
  if self.run.keep_best and validation_loss < self.best_loss then
    self:write(self.best, step, util.merged(self.notes, {validation_loss = validation_loss}))
    self.best_loss = validation_loss
  end
end

return Folder
