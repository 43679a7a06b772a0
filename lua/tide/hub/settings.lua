-- Hugging Face's environment variables. They are read at each download.
local check = require "tide.check"
local files = require "tide.files"

local TRUE = {["1"] = true, ON = true, YES = true, TRUE = true}

---@class tide.HubSettings
---@field cache string
---@field endpoint string with no slash at its end
---@field token? string
---@field offline? boolean
---@field quiet? boolean
---@field seconds integer of silence, after which a request fails
---@field certificates? string a file

---@param ... string names
---@return string? # the first that is set and not empty
local function variable(...)
  for _, name in ipairs {...} do
    if (os.getenv(name) or "") ~= "" then
      return os.getenv(name)
    end
  end
end

---@param ... string names
---@return boolean?
local function flag(...)
  return TRUE[(variable(...) or ""):upper()]
end

---@param path string
---@return string
local function expanded(path)
  if not path:find("^~/") then
    return path
  end
  return (variable "HOME" or check.fail("hub.download: HOME is not set; set it, or HF_HOME")) .. path:sub(2)
end

---@return tide.HubSettings
return function()
  local home = variable "HF_HOME" or (variable "XDG_CACHE_HOME" or "~/.cache") .. "/huggingface"
  local settings = {
    cache = expanded(variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home .. "/hub"),
    endpoint = (variable "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", ""),
    offline = flag("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"), quiet = flag "HF_HUB_DISABLE_PROGRESS_BARS",
    seconds = tonumber((variable "HF_HUB_DOWNLOAD_TIMEOUT" or ""):match("^0*([1-9]%d?%d?%d?%d?)$")) or 30,
    certificates = variable("SSL_CERT_FILE", "CURL_CA_BUNDLE"),
  }
  check.that(settings.endpoint:find("^https?://[^/]"), "hub.download", "HF_ENDPOINT", "an http or https address",
    settings.endpoint)
  if not (settings.offline or flag "HF_HUB_DISABLE_IMPLICIT_TOKEN") then
    local token = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
    local path = not token and expanded(variable "HF_TOKEN_PATH" or home .. "/token")
    token = token or path and files.exists(path) and files.read_text("hub.download", path) or ""
    settings.token = token:match("^%s*([!-~]+)%s*$")
    if token:find("%S") and not settings.token then
      check.fail("hub.download: the token in %s is not one word", path or "HF_TOKEN")
    end
  end
  return settings
end
