-- What the models share: how they are called, on batches, on packed documents or with a cache.
--
-- A model has `tokens`, `blocks`, `norm`, and `output` unless the embedding is reused for that. Each norm also does the
-- dropout and the residual sum that come before it, so a block hands on its last branch and the residual apart. The
-- residual stays f32 in a half-precision model.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local may_bypass = require("tide.nn.module").may_bypass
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

---@class tide.DecoderInputs: tide.Sequences
---@field embeddings? tide.Tensor [...,width], in place of `model.tokens(ids)`. The ids may then be nil
---@field positions? tide.Tensor integers, [L], [B,L] or packed [total], for rotary or learned positions. By default
---  they count from 0 in each sequence, or follow the cache

---@class tide.DecoderOptions: tide.DecoderInputs
---@field cache? tide.ModelCache from `new_cache`, to whose rows the sequences are appended. No gradient is recorded
---@field last_only? boolean give the logits of each sequence's last real token alone

---@class tide.DecoderLossOptions: tide.DecoderInputs
---@field reduction? "mean"|"sum"|"none" by default the mean

---@class tide.HiddenOptions: tide.DecoderOptions
---@field block? integer|integer[] by default the last; 0 gives the embeddings. A list gives a list

---@class tide.AttentionWeightsOptions: tide.DecoderInputs
---@field block integer one that has an nn.Attention

---Where the tokens of one call lie. It always has the `positions` of packed tokens.
---@class tide.Layout: tide.DecoderOptions
---@field counts? tide.Tensor i32 [B], with a recurrent state: how many tokens of each sequence enter it

local MAX_LAYERS = 10000
local SHARED_TYPES = check.option_types "tide.DecoderConfig"
local forward_options = check.options "tide.DecoderOptions"
local loss_options = check.options "tide.DecoderLossOptions"
local input_options = check.options "tide.DecoderInputs"
local hidden_options = check.options "tide.HiddenOptions"
local weights_options = check.options "tide.AttentionWeightsOptions"
local cache_options = check.options "Decoder:new_cache"

local capped = tide.fuse(function(logits, cap)
  return cap * (logits / cap):tanh()
end)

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
  self.config, self.first_config = copy, util.merged(copy) -- `models.save` tells changed layers by the second
  return copy
end

---The options with which a norm first adds a branch to the residual, and returns that sum too.
Decoder.joining = tide.nn.Block.joining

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
---@param options {batch: integer, capacity: integer, rewindable: boolean?} the rows, and the most tokens in each.
---  Attention over a window keeps only that window, unless the cache is to be `rewindable` by `truncate`, as
---  Hybrid's is by default
---@return tide.ModelCache
function Decoder:new_cache(options)
  options = cache_options("new_cache", options)
  local batch = check.integer("new_cache", "batch", options.batch, 1)
  local capacity = check.integer("new_cache", "capacity", options.capacity, 1)
  local context, weight = self.config.context or capacity, self.tokens.weight
  check.that(capacity <= context, "new_cache", "capacity", "at most the model's context of " .. context, capacity)
  return new_cache(self, {
    batch = batch, capacity = capacity, dtype = weight:dtype(), device = weight:device(),
    rewindable = options.rewindable,
  })
end

---@param self tide.Module
---@param ids? tide.Tensor
---@param layout tide.Layout
---@return tide.Tensor? # a tensor with an element for each token
local function checked_embeddings(self, ids, layout)
  local x, width = layout.embeddings, self.config.width
  if not x then
    return ids
  end
  local fits = dtypes.accumulator[x:dtype()] and x:rank() == (layout.offsets and 2 or 3) and x:size(-1) == width
  local shape = (layout.offsets and "[total,%d]" or "[batch,length,%d]"):format(width)
  check.that(fits, self.class_name, "embeddings", "floating point, " .. shape, x)
  local each = x:detach():select(-1, 1)
  check.that(ids == nil or tide.is_tensor(ids) and check.shape_text(ids:shape()) == check.shape_text(each:shape()),
    self.class_name, "ids", "nil, or one for each of the embeddings", ids)
  return each
end

---Checks the arguments of a call.
---@param ids? tide.Tensor
---@param options? tide.DecoderOptions
---@return tide.Layout
function Decoder:layout(ids, options)
  local name, context = self.class_name, self.config.context
  local layout = util.merged(forward_options(name, options))
  local offsets, cache, given = layout.offsets, layout.cache, layout.positions
  local tokens = checked_embeddings(self, ids, layout) --[[@as tide.Tensor]]
  local count = sequences.count(name, "ids", tokens, layout)
  if cache then
    check.that(cache.model == self, name, "cache", "from this model's new_cache", cache)
    local expected = (offsets and "%d packed sequences" or "[%d,length]"):format(cache.batch)
    check.that(count == cache.batch, name, "ids", expected .. ", as the cache has that batch", tokens)
  elseif offsets then
    check.that(not (layout.lengths or layout.last_only), name, "offsets", "given with a cache, or no other option",
      offsets)
  end
  if given then
    local fits = given:rank() > 0 and given:size(-1) == tokens:size(-1) and not dtypes.accumulator[given:dtype()]
      and (given:rank() == 1 or given:rank() == tokens:rank() and #given == #tokens)
    check.that(fits, name, "positions", "integers, one for each token of a row or of them all", given)
  elseif offsets then
    layout.positions = tide.packed_positions(offsets, #tokens, {context = context, start = cache and cache.lengths})
  elseif context then
    check.that(tokens:size(2) <= context, name, "ids", "[batch,length] with a length of at most " .. context, tokens)
  end
  return layout
end

---What the first block takes. A model may override it.
---@param ids? tide.Tensor
---@param layout? tide.Layout
---@return tide.Tensor # [...,width]
function Decoder:embed(ids, layout)
  local given = type(layout) == "table" and layout.embeddings
  return given and tide.to(given, self.tokens.weight:dtype()) or self.tokens(ids)
end

---Runs `body(self, embeddings, layout)`, in a cache's reserved room if there is a cache.
---@param self tide.Module
---@param ids? tide.Tensor
---@param layout tide.Layout
---@param body function
---@return any
local function run(self, ids, layout, body)
  local cache = layout.cache
  if not cache then
    return body(self, self:embed(ids, layout), layout)
  end
  local x = tide.no_grad(self.embed, self, ids, layout)
  local starts, counts = sequences.reserve(cache, x:size(-2), layout)
  layout.counts = cache.window == 0 and counts or nil
  return util.finally(function(ok)
    for _, kv_cache in ipairs(cache.kv_caches) do -- also those that did not append
      kv_cache.lengths, kv_cache.reserved, kv_cache.chunk = cache.lengths, nil, nil
    end
    if not ok then -- such as for want of memory: some blocks have not seen the chunk
      cache.lengths:copy_(starts)
    end
  end, pcall(tide.no_grad, body, self, x, layout))
end

---@param self tide.Module
---@param number integer
---@param x tide.Tensor
---@param residual? tide.Tensor
---@param layout tide.Layout
---@return tide.Tensor branch
---@return tide.Tensor residual
local function run_block(self, number, x, residual, layout)
  local block = self.blocks[number]
  if self.config.recompute and not layout.cache then
    return tide.recompute(block, x, residual, layout)
  end
  return block(x, residual, layout, layout.cache and layout.cache.blocks[number])
end

---@param self tide.Module
---@param x tide.Tensor the embeddings
---@param layout tide.Layout
---@return tide.Tensor # what the output layer takes
local function features(self, x, layout)
  local residual
  for number in ipairs(self.blocks) do
    x, residual = run_block(self, number, x, residual, layout)
  end
  x = self.norm(x, Decoder.joining(x, residual, self.config.dropout))
  return layout.last_only and sequences.last_tokens(x, layout) or x
end

---@param self tide.Module
---@param x tide.Tensor features
---@return tide.Tensor
local function logits_of(self, x)
  x = self.output and self.output(x) or tide.linear(x, self.tokens.weight)
  return self.logit_cap and capped(x, self.logit_cap) or x
end

---@param self tide.Module
---@param x tide.Tensor the embeddings
---@param layout tide.Layout
---@return tide.Tensor
local function logits(self, x, layout)
  return (logits_of(self, features(self, x, layout)))
end

---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param options? tide.DecoderOptions
---@return tide.Tensor logits [B,L,vocab], [total,vocab], or with `last_only` [sequences,1,vocab]
function Decoder:forward(ids, options)
  return run(self, ids, self:layout(ids, options), logits)
end

---The cross-entropy of the model's logits. It takes less time and memory than `cross_entropy(model(ids), targets)`,
---because the logits never exist all at once.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    model:loss(tide.randint(0, 100, {4, 16}), tide.randint(0, 100, {4, 16})):backward()
---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param targets tide.Tensor of the same shape; -100 does not count
---@param options? tide.DecoderLossOptions
---@return tide.Tensor
function Decoder:loss(ids, targets, options)
  local inputs, head = util.merged(loss_options("loss", options)), self.output
  local reduction = inputs.reduction
  inputs.reduction = nil
  if not may_bypass(self, Decoder.forward) or head and (head.bias or not may_bypass(head, tide.nn.Linear.forward)) then
    return tide.cross_entropy(self(ids, next(inputs) and inputs), targets, {reduction = reduction, overwrite = true})
  end
  local x = run(self, ids, self:layout(ids, inputs), features)
  return tide.linear_cross_entropy(x, (head or self.tokens).weight, targets,
    {reduction = reduction, softcap = self.logit_cap})
end

---The log-probability of each target. As in `loss`, the logits never exist all at once.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local ids = tide.randint(0, 100, {4, 9})
---    print(model:log_probs(ids:slice(2, 1, -2), ids:slice(2, 2)):sum(2))
---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param targets tide.Tensor of the same shape
---@param options? tide.DecoderInputs
---@return tide.Tensor # of that shape, f32 or f64; 0 where the target is -100
function Decoder:log_probs(ids, targets, options)
  return 0 - Decoder.loss(self, ids, targets, util.merged(input_options("log_probs", options), {reduction = "none"}))
end

---The residual stream after a block: the sum of the embeddings and every branch so far, before any norm.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local streams = model:hidden(tide.randint(0, 100, {1, 5}), {block = {0, 1, 2}})
---    print(model:unembed(streams[2]):argmax(-1))
---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param options? tide.HiddenOptions
---@return tide.Tensor|tide.Tensor[] # [...,width], never in half precision
function Decoder:hidden(ids, options)
  options = util.merged(hidden_options("hidden", options))
  local asked, last, streams = options.block or #self.blocks, options.cache and #self.blocks or 0, {}
  local numbers = type(asked) == "table" and asked or {asked}
  check.list("hidden", "block", numbers)
  for _, number in ipairs(numbers) do
    last = math.max(last, check.number("hidden", "block", check.integer("hidden", "block", number), 0, #self.blocks))
  end
  options.block = nil
  run(self, ids, self:layout(ids, options), function(_, x, layout)
    local residual
    for done = 0, last do
      if done > 0 then
        x, residual = run_block(self, done, x, residual, layout)
      end
      for i, number in ipairs(numbers) do
        if number == done then
          local stream = residual and residual + x or x:to(dtypes.accumulator[x:dtype()])
          streams[i] = layout.last_only and sequences.last_tokens(stream, layout) or stream
        end
      end
    end
  end)
  return type(asked) == "table" and streams or streams[1]
end

---The logits that a residual stream would give after the last block: the final norm, then the output layer.
---@param stream tide.Tensor [...,width], as from `hidden`
---@return tide.Tensor # [...,vocab]
function Decoder:unembed(stream)
  return (logits_of(self, self.norm(stream):to(self.tokens.weight:dtype())))
end

---The weights with which each query of a block's attention takes each key's value.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    print(model:attention_weights(tide.randint(0, 100, {1, 4}), {block = 2})[{1, 1}])
---@param ids tide.Tensor [B,L], or [total] with `offsets`
---@param options tide.AttentionWeightsOptions
---@return tide.Tensor # [B,heads,L,L], or [heads,total,total]
function Decoder:attention_weights(ids, options)
  options = weights_options("attention_weights", options)
  local block, layer, weights = self.blocks[options.block or 0], nil, nil
  for _, part in (block or self.norm):named_modules() do
    layer = layer or part.attend and part
  end
  check.that(layer, "attention_weights", "block", "the number of a block with an nn.Attention", options.block)
  local own, attend = rawget(layer, "attend"), layer.attend
  rawset(layer, "attend", function(_, q, k, v, given)
    local results = {attend(layer, q, k, v, util.merged(given, {return_weights = true}))}
    weights = table.remove(results)
    return unpack(results)
  end)
  util.finally(function() layer.attend = own end, pcall(tide.no_grad, Decoder.hidden, self, ids, options))
  return weights --[[@as tide.Tensor]]
end

return Decoder
