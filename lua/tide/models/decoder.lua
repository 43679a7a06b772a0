-- What the models share: how they are called, on batches, on packed documents or with a cache.
--
-- A model has `tokens`, `blocks`, `norm`, and `output` unless the embedding is reused for that. Each norm also does the
-- dropout and the residual sum that come before it, so a block hands on its last branch and the residual apart. The
-- residual stays f32 in a half-precision model.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local new_cache = require "tide.models.cache"
local sequences = require "tide.sequences"
local tide = require "tide"
local util = require "tide.util"

---@class tide.DecoderConfig
---@field vocab integer the number of ids
---@field layers integer the number of blocks, at most 10000
---@field heads integer of attention
---@field width integer of the residual
---@field context? tide.PositiveInteger the longest sequence, document or cache; by default no limit
---@field hidden? tide.PositiveInteger the width inside the MLP; by default 4 * width in GPT, and elsewhere 8/3 * width
---  rounded up to a multiple of 64
---@field eps? number of the norms; by default 1e-5
---@field tied? boolean whether the token embedding is also the output layer; by default it is
---@field recompute? boolean keep only each block's inputs for backward, and run the block again there. It may be set on
---  `model.config` later
---@field start_token? integer for generation; saved and loaded with the model
---@field end_tokens? integer[] likewise

---@class tide.DecoderOptions: tide.Sequences
---@field cache? tide.ModelCache from `new_cache`, to whose rows the sequences are appended. No gradient is recorded
---@field last_only? boolean give the logits of each sequence's last real token alone

---Where the tokens of one call lie.
---@class tide.Layout: tide.DecoderOptions
---@field positions? tide.Tensor [total]: each packed token's place in its document
---@field counts? tide.Tensor i32 [B], with a cache: how many tokens of each sequence enter it

local MAX_LAYERS = 10000
local SHARED_TYPES = check.option_types "tide.DecoderConfig"
local forward_options = check.options "tide.DecoderOptions"
local loss_options = check.options "Decoder:loss"
local cache_options = check.options "Decoder:new_cache"

---The parent class of the models.
local Decoder = tide.nn.Module("Decoder")

---Checks a config, and keeps a copy with its defaults as `self.config`.
---@param config tide.DecoderConfig
---@param types table<string, string> of the model's own keys, as `check.option_types` gives them; a "size" is an
---  integer above 0
---@param defaults table
---@return table
function Decoder:configure(config, types, defaults)
  local name, known = self.class_name, util.merged(SHARED_TYPES, types)
  local copy = util.merged({eps = 1e-5, tied = true}, defaults, check.options(known)(name, config))
  for _, key in ipairs {"vocab", "layers", "heads", "width"} do
    check.integer(name, key, copy[key], 1)
  end
  check.number(name, "layers", copy.layers, 1, MAX_LAYERS)
  check.integer(name, "start_token", copy.start_token or 0, 0)
  check.list(name, "end_tokens", copy.end_tokens or {})
  for _, id in ipairs(copy.end_tokens or {}) do
    check.integer(name, "each of end_tokens", id, 0)
  end
  self.config = copy
  return copy
end

---The options with which a norm first adds a branch to the residual, and returns that sum too.
---@param x tide.Tensor the branch
---@param residual? tide.Tensor
---@param dropout? number
---@return tide.AddNormOptions
function Decoder.joining(x, residual, dropout)
  return {residual = residual, residual_dtype = dtypes.accumulator[x:dtype()], dropout = dropout, return_sum = true}
end

---The options with which a block calls its nn.Attention.
---@param layout tide.Layout
---@param cache? tide.KVCache
---@return tide.AttentionLayerOptions
function Decoder.attending(layout, cache)
  return {offsets = layout.offsets, positions = layout.positions, cache = cache, q_lengths = cache and layout.lengths}
end

---Makes an empty cache, in the model's dtype and on its device.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local cache = model:new_cache {batch = 1, capacity = 64}
---    local logits = model(tide.randint(0, 100, {1, 5}), {cache = cache, last_only = true})
---@param options {batch: integer, capacity: integer} the rows, and the most tokens in each
---@return tide.ModelCache
function Decoder:new_cache(options)
  options = cache_options("new_cache", options)
  local batch = check.integer("new_cache", "batch", options.batch, 1)
  local capacity = check.integer("new_cache", "capacity", options.capacity, 1)
  local context, weight = self.config.context or capacity, self.tokens.weight
  check.that(capacity <= context, "new_cache", "capacity", "at most the model's context of " .. context, capacity)
  return new_cache(self, {batch = batch, capacity = capacity, dtype = weight:dtype(), device = weight:device()})
end

---Checks the arguments of a call.
---@param ids tide.Tensor
---@param options? tide.DecoderOptions
---@return tide.Layout
function Decoder:layout(ids, options)
  local name, context = self.class_name, self.config.context
  options = forward_options(name, options)
  local offsets, cache = options.offsets, options.cache
  local count = sequences.count(name, "ids", ids, options)
  if cache then
    check.that(cache.model == self, name, "cache", "from this model's new_cache", cache)
    local expected = (offsets and "%d packed sequences" or "[%d,length]"):format(cache.batch)
    check.that(count == cache.batch, name, "ids", expected .. ", as the cache has that batch", ids)
  elseif offsets then
    check.that(not (options.lengths or options.last_only), name, "offsets", "given with a cache, or no other option",
      offsets)
  end
  local layout = util.merged(options)
  if offsets then
    layout.positions = tide.packed_positions(offsets, #ids, {context = context, start = cache and cache.lengths})
  elseif context then
    check.that(ids:size(2) <= context, name, "ids", "[batch,length] with a length of at most " .. context, ids)
  end
  return layout
end

---What the first block takes. A model may override it.
---@param ids tide.Tensor
---@return tide.Tensor # [...,width]
function Decoder:embed(ids)
  return self.tokens(ids)
end

---@param self tide.Module
---@param x tide.Tensor the embeddings
---@param layout tide.Layout
---@return tide.Tensor # what the output layer takes
local function features(self, x, layout)
  local residual
  for i, block in ipairs(self.blocks) do
    if self.config.recompute and not layout.cache then
      x, residual = tide.recompute(block, x, residual, layout)
    else
      x, residual = block(x, residual, layout, layout.cache and layout.cache.blocks[i])
    end
  end
  x = self.norm(x, Decoder.joining(x, residual, self.config.dropout))
  return layout.last_only and sequences.last_tokens(x, layout) or x
end

---@param self tide.Module
---@param x tide.Tensor the embeddings
---@param layout tide.Layout
---@return tide.Tensor
local function logits(self, x, layout)
  x = features(self, x, layout)
  return self.output and self.output(x) or tide.linear(x, self.tokens.weight)
end

---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param options? tide.DecoderOptions
---@return tide.Tensor logits [B,L,vocab], [total,vocab], or with `last_only` [sequences,1,vocab]
function Decoder:forward(ids, options)
  local layout = self:layout(ids, options)
  local cache = layout.cache
  if not cache then
    return logits(self, self:embed(ids, layout), layout)
  end
  local x = tide.no_grad(self.embed, self, ids, layout)
  local starts, counts = sequences.reserve(cache, x:size(-2), layout)
  layout.counts = counts
  return util.finally(function(ok)
    for _, kv_cache in ipairs(cache.kv_caches) do -- also those that did not append
      kv_cache.lengths, kv_cache.reserved = cache.lengths, nil
    end
    if not ok then -- such as for want of memory: some blocks have not seen the chunk
      cache.lengths:copy_(starts)
    end
  end, pcall(tide.no_grad, logits, self, x, layout))
end

---The cross-entropy of the model's logits. It takes less time and memory than `cross_entropy(model(ids), targets)`,
---because the logits never exist all at once.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    model:loss(tide.randint(0, 100, {4, 16}), tide.randint(0, 100, {4, 16})):backward()
---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param targets tide.Tensor of the same shape; -100 does not count
---@param options? {offsets: tide.Tensor?, reduction: "mean"|"sum"?} by default the mean
---@return tide.Tensor
function Decoder:loss(ids, targets, options)
  options = loss_options("loss", options)
  local head, packing = self.output, options.offsets and {offsets = options.offsets}
  -- A subclass may make its logits another way, and LoRA may have replaced the output layer.
  if self.forward ~= Decoder.forward or head and (head.forward ~= tide.nn.Linear.forward or head.bias) then
    return tide.cross_entropy(self(ids, packing), targets, {reduction = options.reduction, overwrite = true})
  end
  local layout = self:layout(ids, packing)
  local x = features(self, self:embed(ids, layout), layout)
  return tide.linear_cross_entropy(x, (head or self.tokens).weight, targets, {reduction = options.reduction})
end

return Decoder
