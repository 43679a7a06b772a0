-- Training data: text as characters, token files, conversations, and batches of them.
local tokens = require "tide.data.tokens"

---@class tide.data
local data = {
  text = require "tide.data.text",
  tokens = tokens.open,
  write_tokens = require("tide.data.write_tokens").write,
  loader = require "tide.data.loader",
  conversations = require "tide.data.conversations",
  packer = require "tide.data.packer",
}

return data
