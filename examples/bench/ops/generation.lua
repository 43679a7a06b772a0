-- The calls of tide.generate that ops.lua times, on a bf16 Llama with random weights, by default of Llama 3.2 1B's
-- shape. Each `make` gives a function that returns the seconds that count, and the least work that they need: the bytes
-- of the weights and of the used cache, and the operations of the prompts' products.
local tide = require "tide"

local SIZES = "layers H Hkv C hidden vocab"
local FIRST, LAST = 10, 137 -- the tokens that are timed

local function new_model(c)
  local model = tide.models.Llama {
    layers = c.layers or 16, heads = c.H or 32, kv_heads = c.Hkv or 8, width = c.C or 2048, hidden = c.hidden or 8192,
    vocab = c.vocab or 128256, rope_base = 500000,
  }:to "bf16"
  local config, weights = model.config, 0
  for _, parameter in ipairs(model:parameters()) do
    weights = weights + parameter:numel()
  end
  return model, weights, 4 * config.layers * config.kv_heads * config.width / config.heads
end

local generation = {}

generation.decode = {needed = "batch prompt", optional = SIZES, pass = "token"}

function generation.decode.make(c)
  local model, weights, token_bytes = new_model(c)
  local prompts = tide.randint(model.config.vocab, {c.batch, c.prompt}):totable()
  return function()
    local times = {}
    tide.generate(model, prompts, {max_tokens = LAST, top_k = 50, on_token = function(row)
      times[#times + 1] = row == c.batch and tide.clock() or nil
    end})
    return (times[LAST] - times[FIRST - 1]) / (LAST - FIRST + 1)
  end, 2 * weights + c.batch * (c.prompt + (FIRST + LAST) / 2) * token_bytes, 0
end

generation.generate = {needed = "requests", optional = SIZES, pass = "all"}

function generation.generate.make(c)
  local model, weights, token_bytes = new_model(c)
  local vocab, prompts, wanted, tokens, read = model.config.vocab, {}, {}, 0, 0
  for i = 1, c.requests do
    prompts[i], wanted[i] = tide.randint(vocab, {100 + i * 389 % 925}):totable(), 100 + i * 577 % 925
    tokens, read = tokens + #prompts[i], read + wanted[i] * (#prompts[i] + wanted[i] / 2)
  end
  local steps = math.max(unpack(wanted))
  return function()
    local start = tide.clock()
    tide.generate(model, prompts, {max_tokens = wanted, top_k = 50})
    return tide.clock() - start
  end, steps * 2 * weights + read * token_bytes, 2 * tokens * (weights - vocab * model.config.width)
end

return generation
