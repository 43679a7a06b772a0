-- A decoder's block, of any mixer and any feed-forward part.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local util = require "tide.util"

local block_options = check.options "tide.BlockConfig"

---@class tide.BlockConfig
---@field mixer tide.Module what passes information between tokens: an nn.Attention, GatedDeltaNet, Mamba2 or ShortConv,
---  or any module that is called as they are
---@field feed_forward? tide.Module such as an nn.GatedMLP, MLP or Experts; by default none
---@field width? integer by default the mixer's
---@field norm? tide.Module the class of the norms; by default nn.RMSNorm
---@field eps? number of the norms
---@field zero_centered? boolean likewise
---@field output_norms? boolean whether each branch is also normalised before it joins the residual, as in Gemma

---A norm and a mixer, then a norm and a feed-forward part, each pair adding to the residual stream. A norm also does
---the sum that comes before it, so a block takes and gives the stream in two parts: the last branch, and the rest.
---
---Example:
---    local block = tide.nn.Block {
---      mixer = tide.nn.Attention {width = 32, heads = 4, causal = true, rotary = {}},
---      feed_forward = tide.nn.GatedMLP {width = 32, hidden = 64},
---    }
---    local branch, residual = block(tide.randn {2, 16, 32})
---    local stream = residual + branch
local Block = module.new_class("Block")

---@param options tide.BlockConfig
function Block:init(options)
  options = block_options("Block", options)
  local mixer, feed_forward, class = options.mixer, options.feed_forward, options.norm or nn.RMSNorm
  check.that(module.is_module(mixer), "Block", "mixer", "a module", mixer)
  check.callable("Block", "feed_forward", feed_forward or mixer)
  check.callable("Block", "norm", class)
  local width = check.integer("Block", "width", options.width or mixer.width, 1)
  for name, branch in pairs {mixer = mixer, feed_forward = feed_forward} do
    local norm = {eps = options.eps, zero_centered = options.zero_centered}
    self[name], self[name .. "_norm"] = branch, class(width, norm)
    self[name .. "_output_norm"] = options.output_norms and class(width, norm) or nil
  end
end

---The options with which a norm first adds a branch to the residual, and returns that sum too.
---@param x tide.Tensor the branch
---@param residual? tide.Tensor
---@param dropout? number
---@return tide.AddNormOptions
function Block.joining(x, residual, dropout)
  check.tensor("joining", "x", x)
  return {residual = residual, residual_dtype = dtypes.accumulator[x:dtype()], dropout = dropout, return_sum = true}
end

---The options with which a block calls its mixer.
---@param layout? tide.Layout
---@param cache? table the block's own
---@return tide.MixerOptions
function Block.mixing(layout, cache)
  layout = check.with_defaults("mixing", {}, layout)
  local lengths = (cache or layout.cache) and (layout.counts or layout.lengths)
  return {offsets = layout.offsets, positions = layout.positions, lengths = lengths, cache = cache}
end

---A subclass that keeps its parts under other names gives them here.
---@return tide.Module mixer_norm
---@return tide.Module mixer
---@return tide.Module? feed_forward_norm
---@return tide.Module|function|nil feed_forward
function Block:parts()
  return self.mixer_norm, self.mixer, self.feed_forward_norm, self.feed_forward
end

---Makes the mixer's empty cache. Attention over a window keeps only that window, unless `rewindable` is set.
---@param like tide.CacheLike
---@return table
function Block:new_cache(like)
  check.that(type(like) == "table", "new_cache", "the options", "a table", like)
  local _, mixer = self:parts()
  check.that(mixer.new_cache, "new_cache", "a block's mixer", "a module with new_cache", mixer)
  return mixer:new_cache(util.merged({rewindable = false}, like))
end

---@param x tide.Tensor [...,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@param layout? tide.Layout
---@param cache? table from `new_cache`
---@return tide.Tensor branch
---@return tide.Tensor residual
function Block:forward(x, residual, layout, cache)
  local mixer_norm, mixer, feed_forward_norm, feed_forward = self:parts()
  x, residual = mixer_norm(x, Block.joining(x, residual))
  x = mixer(x, self.mixing(layout, cache))
  x = self.mixer_output_norm and self.mixer_output_norm(x) or x
  if feed_forward and feed_forward_norm then
    x, residual = feed_forward_norm(x, Block.joining(x, residual))
    x = feed_forward(x)
    x = self.feed_forward_output_norm and self.feed_forward_output_norm(x) or x
  end
  return x, residual
end

return Block
