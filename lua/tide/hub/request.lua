-- A request to the hub, with its redirects. The token goes only to the endpoint's own scheme, host and port.
local native = require "tide.native"
local util = require "tide.util"

local MAX_REDIRECTS, MAX_UNWANTED_BYTES = 10, 2 ^ 20

---@class tide.HubRequest
---@field path string after the endpoint
---@field from? integer the first byte wanted
---@field receive? fun(bytes: string, status: integer): string? takes the body of a success, and may give a reason to
---  stop; with none, only the head is asked for

---@class tide.HubAnswer
---@field status integer
---@field headers table<string, string> by their names in lower case
---@field problem? string why it failed
---@field passing? boolean trying again may help
---@field location? string

---@param url string
---@return string?
local function origin(url)
  return url:lower():match("^https?://[^/?#]*")
end

---@param handle userdata
---@param request tide.HubRequest
---@return tide.HubAnswer
local function read_answer(handle, request)
  local unwanted, ended, problem, refusal = 0, false, nil, nil
  while not (ended or refusal or unwanted > MAX_UNWANTED_BYTES) do
    local bytes
    bytes, ended, problem = native.read_request(handle)
    local status = native.request_status(handle)
    if request.receive and bytes ~= "" and (status == 200 or status == 206) then
      refusal = request.receive(bytes, status)
    else
      unwanted = unwanted + #bytes
    end
  end
  local status, head, location = native.request_status(handle)
  local answer = {status = status, headers = {}, location = location, problem = refusal or problem}
  for name, value in head:gmatch("\n([%w-]+):[ \t]*([^\r\n]*)") do
    answer.headers[name:lower()] = value
  end
  answer.passing = not refusal and (problem ~= nil or status == 429 or status >= 500)
  return answer
end

---@param settings tide.HubSettings
---@param answer tide.HubAnswer
---@return string
local function explain(settings, answer)
  local said, advice = answer.headers["x-error-message"], ""
  if answer.status == 401 or answer.status == 403 then
    advice = "; check the name, and for a private or gated model, " .. (settings.token and "that the token has access"
      or "set HF_TOKEN")
  end
  return ("the server answered %d%s%s"):format(answer.status,
    said and (" (%s)"):format((said:sub(1, 300):gsub("[^ -~]", "?"))) or "", advice)
end

---@param settings tide.HubSettings
---@param request tide.HubRequest
---@return tide.HubAnswer
return function(settings, request)
  local url = settings.endpoint .. request.path
  for _ = 0, MAX_REDIRECTS do
    local headers = {"Accept-Encoding: identity", request.from and ("Range: bytes=%d-"):format(request.from)}
    if settings.token and origin(url) == origin(settings.endpoint) then
      headers[#headers + 1] = "Authorization: Bearer " .. settings.token
    end
    local handle = native.open_request(url, headers, not request.receive, settings.seconds, settings.certificates)
    local answer = util.finally(function() native.close_request(handle) end, pcall(read_answer, handle, request))
    local location = answer.location
    if answer.problem or answer.status == 200 or answer.status == 206 then
      return answer
    elseif not location then
      return util.merged(answer, {problem = explain(settings, answer)})
    elseif not request.receive and answer.headers["x-linked-etag"] and answer.headers["x-linked-size"] then
      return answer -- the hub has described the file that another host stores
    elseif not origin(location) or url:lower():find("^https") and not location:lower():find("^https") then
      return util.merged(answer, {problem = "the server redirects to an address that is not https"})
    end
    url = location
  end
  return {status = 0, headers = {}, problem = "the server redirects too often"}
end
