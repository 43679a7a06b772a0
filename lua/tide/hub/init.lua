-- Models from Hugging Face's hub, by name.
local check = require "tide.check"

---@class tide.hub
local hub = {}

---@class tide.DownloadOptions
---@field revision? string a branch, a tag or a commit's hash; "main" by default
---@field weights? boolean true by default; false fetches only the configs and the tokenizer

local read_options = check.options "tide.DownloadOptions"

---Fetches the files of a model that tide reads into Hugging Face's cache, unless they are there already.
---Example: no-run
---    local folder = tide.hub.download "HuggingFaceTB/SmolLM2-135M-Instruct"
---@param name string "owner/name"
---@param options? tide.DownloadOptions
---@return string folder
function hub.download(name, options)
  local is_name = type(name) == "string" and name:find("^[%w_][%w._-]*/[%w_][%w._-]*$") and not name:find("%-%-")
  check.that(is_name, "hub.download", "name", '"owner/name"', name)
  options = read_options("hub.download", options)
  local revision = options.revision or "main"
  local is_revision = ("/" .. revision):gsub("/[%w_][%w._+-]*", "") == ""
  check.that(is_revision, "hub.download", "revision", "a branch, a tag or a commit's hash", revision)
  return require "tide.hub.repository"(name, revision, options.weights ~= false)
end

---Downloads the model that a path such as "hf:owner/name" or "hf:owner/name@revision" names. Loaders call this.
---Example:
---    assert(tide.hub.resolve "models/mine" == "models/mine")
---@param path string
---@param options? tide.DownloadOptions
---@return string # the model's folder, or any other path as it is
function hub.resolve(path, options)
  check.that(type(path) == "string", "hub.resolve", "path", "a string", path)
  options = read_options("hub.resolve", options)
  local name, at, revision = path:match("^hf:([^@]*)(@?)(.*)$")
  return name and hub.download(name, {revision = at ~= "" and revision or options.revision, weights = options.weights})
    or path
end

return hub
