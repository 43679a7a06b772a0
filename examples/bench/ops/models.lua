-- The models whose training steps ops.lua times. Each names the keys of its cases, and its `make` gives a model with a
-- `loss`, and the floating-point operations that a token costs.
local tide = require "tide"
local nn = tide.nn

-- 6 for each weight of a matrix product, and the causal half of 12 for each pair of positions and column of q.
local function flops(c, weights_a_block, q_width)
  return 6 * (c.layers * (weights_a_block + c.L * q_width) + c.vocab * c.C)
end

local models = {}

models.train = {needed = "layers H C vocab B L", optional = "dropout dtype"}

function models.train.make(c)
  local model = tide.models.GPT {
    vocab = c.vocab, context = c.L, layers = c.layers, heads = c.H, width = c.C, dropout = c.dropout,
  }
  return model:to(c.dtype or "bf16"), flops(c, 12 * c.C ^ 2, c.C)
end

models.decoder = {needed = "layers H Hkv C hidden vocab B L", optional = "D qk_norm dtype fp8 lora"}

function models.decoder.make(c)
  local size = c.D or c.C / c.H
  local model = tide.models.Llama {
    vocab = c.vocab, layers = c.layers, heads = c.H, kv_heads = c.Hkv, head_size = size, width = c.C,
    hidden = c.hidden, qk_norm = c.qk_norm == 1,
  }
  model = c.fp8 == 1 and nn.fp8(model) or model
  local weights = (2 * (c.H + c.Hkv) * size + 3 * c.hidden) * c.C
  local spared = c.lora and 2 * (c.layers * weights + c.vocab * c.C) or 0 -- frozen weights have no gradient
  model = c.lora and tide.lora.add(model, {rank = c.lora}) or model
  return model:to(c.dtype or "bf16"), flops(c, weights, c.H * size) - spared
end

models.qwen3_5 = {needed = "layers H Hkv D Hdelta Ddelta C hidden vocab B L", optional = "dtype"}

function models.qwen3_5.make(c)
  local model = tide.models.Qwen3_5 {
    vocab = c.vocab, layers = c.layers, heads = c.H, kv_heads = c.Hkv, head_size = c.D, width = c.C, hidden = c.hidden,
    delta_heads = c.Hdelta, delta_head_size = c.Ddelta,
  }
  local attends, inner = math.floor(c.layers / 4) / c.layers, c.Hdelta * c.Ddelta
  local delta = (5 * inner + 2 * c.Hdelta) * c.C + 3 * inner * c.Ddelta -- the recurrence has three products a token
  local mixer = attends * (3 * c.H + 2 * c.Hkv) * c.D * c.C + (1 - attends) * delta
  return model:to(c.dtype or "bf16"), flops(c, mixer + 3 * c.hidden * c.C, attends * c.H * c.D)
end

-- A researcher's model, in plain ops: norms without weights, a learned mix with the embeddings, a gate on attention,
-- squared ReLU and capped logits. All its fusion is the planner's.
local function normalized(x)
  local mean_square = x:square():mean(-1, {keepdim = true})
  return x * (mean_square + 1e-6):rsqrt()
end

local LabBlock = nn.Module "LabBlock"

function LabBlock:init(width, heads)
  self.heads, self.shares = heads, nn.parameter(tide.tensor {1, 0.1}, {f32 = true})
  for _, layer in ipairs {{"qkv", 1, 3}, {"gate", 1, 1}, {"out", 1, 1}, {"up", 1, 4}, {"down", 4, 1}} do
    self[layer[1]] = nn.Linear(layer[2] * width, layer[3] * width, {bias = false, std = 0.02})
  end
end

function LabBlock:forward(stream, embeddings)
  local dtype = self.qkv.weight:dtype()
  stream = self.shares[1] * stream + self.shares[2] * embeddings
  local input = normalized(stream):to(dtype)
  local parts = self.qkv(input):reshape(input:size(1), input:size(2), 3, self.heads, -1):unbind(3)
  local attended = tide.attention(normalized(parts[1]):rotary(), normalized(parts[2]):rotary(), parts[3],
    {causal = true})
  stream = stream + self.out(attended:flatten(-2) * self.gate(input):sigmoid())
  local hidden = self.up(normalized(stream):to(dtype)):relu():square()
  return stream + self.down(hidden)
end

local Lab, CAP = nn.Module "Lab", 15

function Lab:init(c)
  self.embedding, self.blocks = nn.Embedding(c.vocab, c.C, {std = 0.02}), {}
  for layer = 1, c.layers do
    self.blocks[layer] = LabBlock(c.C, c.H)
  end
end

function Lab:loss(ids, targets)
  local weight, embeddings = self.embedding.weight, self.embedding(ids):to "f32"
  local stream = embeddings
  for _, block in ipairs(self.blocks) do
    stream = block(stream, embeddings)
  end
  local logits = normalized(stream):to(weight:dtype()):linear(weight)
  return tide.cross_entropy(CAP * (logits / CAP):tanh(), targets)
end

models.lab = {needed = "layers H C vocab B L", optional = "dtype"}

function models.lab.make(c)
  return Lab(c):to(c.dtype or "bf16"), flops(c, 13 * c.C ^ 2, c.C)
end

return models
