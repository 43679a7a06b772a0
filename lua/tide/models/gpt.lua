-- A GPT-2-style decoder: learned positions, pre-norm blocks, and the token embedding reused as the output layer.
--
-- Each norm also does the dropout and the residual sum that come before it, so a block hands on its last branch and the
-- residual apart. The residual stays f32 in a half-precision model.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local tide = require "tide"

local nn = tide.nn

---@class tide.GPTConfig
---@field vocab integer
---@field context integer the longest sequence
---@field layers integer
---@field heads integer
---@field width integer
---@field dropout? number
---@field bias? boolean whether linear layers and norms have one; by default they do

local STD = 0.02
local read_config = check.options {
  vocab = "number", context = "number", layers = "number", heads = "number", width = "number", dropout = "number",
  bias = "boolean",
}
local forward_options = check.options {last_only = "boolean"}

---@param x tide.Tensor
---@param residual? tide.Tensor
---@param dropout? number
---@return tide.AddNormOptions
local function joining(x, residual, dropout)
  return {residual = residual, residual_dtype = dtypes.accumulator[x:dtype()], dropout = dropout, return_sum = true}
end

local Block = nn.Module("Block")

---@param config tide.GPTConfig
function Block:init(config)
  local width, bias = config.width, config.bias
  self.dropout = config.dropout
  self.attention_norm, self.mlp_norm = nn.LayerNorm(width, {bias = bias}), nn.LayerNorm(width, {bias = bias})
  self.attention = nn.Attention {
    width = width, heads = config.heads, causal = true, dropout = config.dropout, bias = bias,
  }
  self.mlp = nn.MLP {width = width, activation = "gelu_tanh", bias = bias}
end

---@param x tide.Tensor [B,L,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@return tide.Tensor branch
---@return tide.Tensor residual
function Block:forward(x, residual)
  x, residual = self.attention_norm(x, joining(x, residual, self.dropout))
  x, residual = self.mlp_norm(self.attention(x), joining(x, residual, self.dropout))
  return self.mlp(x), residual
end

local GPT = nn.Module("GPT")

---@param config tide.GPTConfig
function GPT:init(config)
  config = read_config("GPT", config)
  for _, size in ipairs {"vocab", "context", "layers", "heads", "width"} do
    check.integer("GPT", size, config[size], 1)
  end
  self.config, self.blocks = config, {}
  self.tokens = nn.Embedding(config.vocab, config.width, {std = STD})
  self.positions = nn.Embedding(config.context, config.width, {std = STD})
  self.norm = nn.LayerNorm(config.width, {bias = config.bias})
  for i = 1, config.layers do
    self.blocks[i] = Block(config)
  end
  for name, layer in self:named_modules() do
    if layer.class_name == "Linear" then -- those that write to the residual start smaller, as their outputs add up
      local joins = name:find("%.out$") or name:find("%.down$")
      local std = joins and STD / math.sqrt(2 * config.layers) or STD
      layer:init(layer.weight:size(2), layer.weight:size(1), {bias = config.bias, std = std})
    end
  end
end

---@param ids tide.Tensor [B,L]
---@param options? {last_only: boolean?} `last_only` gives just the last position's logits
---@return tide.Tensor logits [B,L,vocab], or [B,1,vocab]
function GPT:forward(ids, options)
  local fits = tide.is_tensor(ids) and ids:rank() == 2 and ids:size(2) <= self.config.context
  check.that(fits, "GPT", "ids", ("[batch,length] with a length of at most %d"):format(self.config.context), ids)
  local x, residual = self.tokens(ids) + self.positions.weight:narrow(1, 1, ids:size(2)), nil
  for _, block in ipairs(self.blocks) do
    x, residual = block(x, residual)
  end
  x = self.norm(x, joining(x, residual, self.config.dropout))
  return tide.linear(forward_options("GPT", options).last_only and x:narrow(2, -1, 1) or x, self.tokens.weight)
end

return GPT
