-- Tokens to text, in as many calls as the caller likes.
local native = require "tide.native"

---What the decoder of a vocabulary of characters does, in order.
---@class tide.DecoderSettings
---@field from? string is replaced in each token
---@field to? string
---@field first_to? string replaces it in the first token instead
---@field byte_fallback? boolean a token such as <0x0A> is that byte
---@field bytes_first? boolean a run of those is a token in which `from` is replaced
---@field strip? string is taken off the start of the text
---@field strip_count? number so many times at most
---@field last? string the type of its last step

---@alias tide.Decoding fun(tokens: string[], more: boolean): string gives the text that no later token can change

---@return tide.Decoding
local function of_bytes()
  local held = ""
  return function(tokens, more)
    local text
    text, held = native.repair_utf8(held .. table.concat(tokens), more)
    return text
  end
end

---As in Hugging Face, one bad byte spoils a whole run of byte tokens. So a run is held back until it ends.
---@param settings tide.DecoderSettings
---@param continues? boolean
---@return tide.Decoding
local function of_characters(settings, continues)
  local from, run, begun, stripped = settings.from and settings.from:gsub("%p", "%%%0"), {}, continues, 0
  from = from and from:gsub("%z", "%%z")
  ---@param token string
  ---@return string
  local function replaced(token)
    local to = not begun and settings.first_to or settings.to
    begun = true
    return from and token:gsub(from, {[settings.from] = to}) or token
  end
  ---@return string
  local function end_run()
    local bytes = table.concat(run)
    run, bytes = {}, native.valid_utf8(bytes) == #bytes and bytes or ("\u{FFFD}"):rep(#bytes)
    return settings.bytes_first and bytes ~= "" and replaced(bytes) or bytes
  end
  return function(tokens, more)
    local parts = {}
    for _, token in ipairs(tokens) do
      local piece = settings.bytes_first and token or replaced(token)
      local byte = settings.byte_fallback and piece:match("^<0x(%x%x)>$")
      if byte then
        run[#run + 1] = string.char(tonumber(byte, 16))
      else
        parts[#parts + 1] = run[1] and end_run() or nil
        parts[#parts + 1] = settings.bytes_first and replaced(piece) or piece
      end
    end
    local text = table.concat(parts) .. (more and "" or end_run())
    while text ~= "" and not continues and stripped < (settings.strip_count or 0) do
      local matches = text:sub(1, #settings.strip) == settings.strip
      text, stripped = matches and text:sub(#settings.strip + 1) or text, matches and stripped + 1 or math.huge
    end
    if not more then
      begun, stripped = continues, 0
    end
    return text
  end
end

---@param settings? tide.DecoderSettings none for a byte-level tokenizer
---@param continues? boolean whether other text comes first, so that the start is like any other place
---@return tide.Decoding
return function(settings, continues)
  return settings and of_characters(settings, continues) or of_bytes()
end
