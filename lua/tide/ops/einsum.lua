-- Einstein's notation, as views, sums and batched matrix products.
local check = require "tide.check"
local dtypes = require "tide.dtypes"

---@class tide.Functions
local functions = {}

-- A term is {x, labels}, with a character of the string for each dimension. Those of `...` get digits.
local DIGITS = "87654321"

---@param labels string
---@param others string
---@param shared boolean
---@return string # the labels that are among the others, or those that are not
local function only(labels, others, shared)
  return (labels:gsub(".", function(label)
    return (others:find(label, 1, true) ~= nil) ~= shared and "" or label
  end))
end

---@param sizes table<string, integer>
---@param labels string
---@return integer[] shape
---@return integer count
local function shape_of(sizes, labels)
  local shape, count = {}, 1
  for label in labels:gmatch(".") do
    shape[#shape + 1], count = sizes[label], count * sizes[label]
  end
  return shape, count
end

---@param term table
---@param wanted string
---@return tide.Tensor # summed over its other labels, and with the wanted ones that it has in that order
local function arranged(term, wanted)
  local summed, order, kept = {}, {}, only(term.labels, wanted, true)
  for label in only(term.labels, wanted, false):gmatch(".") do
    summed[#summed + 1] = term.labels:find(label, 1, true)
  end
  for label in only(wanted, kept, true):gmatch(".") do
    order[#order + 1] = kept:find(label, 1, true)
  end
  return (summed[1] and term.x:sum(summed) or term.x):permute(order)
end

---@param a table
---@param b table
---@param needed string the labels of the result and of all other terms
---@param sizes table<string, integer>
---@return table # their product, as a term
local function contracted(a, b, needed, sizes)
  local shared = only(a.labels, b.labels, true)
  local batch, inner = only(shared, needed, true), only(shared, needed, false)
  local free = only(needed, shared, false)
  local rows, columns = only(a.labels, free, true), only(b.labels, free, true)
  ---@param term table
  ---@param first string
  ---@param second string the labels of the rows, and of the columns
  ---@return tide.Tensor
  local function as_matrices(term, first, second)
    local shape = {select(2, shape_of(sizes, first)), (select(2, shape_of(sizes, second)))}
    if batch ~= "" then
      table.insert(shape, 1, (select(2, shape_of(sizes, batch))))
    end
    return arranged(term, batch .. first .. second):reshape(shape)
  end
  local left, right, labels = as_matrices(a, rows, inner), as_matrices(b, inner, columns), batch .. rows .. columns
  local product = inner == "" and left * right or dtypes.accumulator[left:dtype()] and left:matmul(right)
    or (left:unsqueeze(-1) * right:unsqueeze(-3)):sum(-2)
  return {x = product:reshape((shape_of(sizes, labels))), labels = labels}
end

---@param terms table[]
---@param sizes table<string, integer>
---@return integer first
---@return integer second of the pair whose product takes least work, preferring any that shares a label
local function cheapest_pair(terms, sizes)
  local least, first, second = math.huge, 1, 2
  for i = 1, #terms do
    for j = i + 1, #terms do
      local added = only(terms[j].labels, terms[i].labels, false)
      local _, work = shape_of(sizes, terms[i].labels .. added)
      work = work * (added ~= "" and added == terms[j].labels and terms[i].labels ~= "" and 2 ^ 64 or 1)
      if work < least then
        least, first, second = work, i, j
      end
    end
  end
  return first, second
end

---Takes the diagonal for a repeated label, and drops dimensions of size 1, which is all that broadcasting needs.
---@param x tide.Tensor
---@param text string its part of the equation
---@param name string the argument
---@param sizes table<string, integer> which it adds to
---@return table term
local function term_of(x, text, name, sizes)
  local unnamed = x:rank() - #text:gsub("%.", "")
  check.that(unnamed == 0 or unnamed > 0 and text:find(".", 1, true), "einsum", name,
    ("a tensor with the dimensions %q"):format(text), x)
  local labels = text:gsub("%.%.%.", DIGITS:sub(#DIGITS - unnamed + 1))
  while labels:find("(.).*%1") do
    local first, label, second = labels:match("()(.).-()%2")
    check.that(x:size(first) == x:size(second), "einsum", name, "of one size wherever it has " .. label, x)
    x = x:diagonal(0, first, second)
    labels = labels:sub(1, first - 1) .. labels:sub(first + 1, second - 1) .. labels:sub(second + 1) .. label
  end
  labels = labels:gsub("()(.)", function(dim, label)
    local size, known = x:size(dim), sizes[label] or 1
    if size ~= known and size ~= 1 and known ~= 1 then
      check.fail("einsum: %s %s has size %d for %s, where an earlier one has %d", name, check.shape_text(x:shape()),
        size, label:find("%d") and "..." or label, known)
    end
    sizes[label] = size == 1 and known or size
    return size == 1 and "" or label
  end)
  return {x = x:squeeze(), labels = labels}
end

---Multiplies tensors whose dimensions are named by letters, and sums over the letters that do not follow `->`. With no
---`->`, the result has those that appear once, in alphabetical order. `...` stands for any other dimensions, and sizes
---of 1 broadcast. The cheapest pair is multiplied first.
---
---Example:
---    local a, b = tide.randn {2, 3}, tide.randn {4, 3}
---    assert(tide.einsum("ij,kj->ik", a, b):allclose(a:matmul(b:transpose()), {atol = 1e-5}))
---@param equation string
---@param ... tide.Tensor of one dtype
---@return tide.Tensor
function functions.einsum(equation, ...)
  check.that(type(equation) == "string", "einsum", "equation", "a string", equation)
  local inputs, output = equation:gsub("%s", ""):match("^([A-Za-z.,]*)(.*)$")
  for text in (inputs .. "," .. output:gsub("^%->", "") .. ","):gmatch("([^,]*),") do
    check.that(text:gsub("%.%.%.", "", 1):find("^[A-Za-z]*$") and (output == "" or output:find("^%->[^,]*$")), "einsum",
      "equation", 'letters and at most one "..." for each tensor, as in "...ij,jk->...ik"', equation)
  end
  local operands, terms, sizes, count = {...}, {}, {}, #inputs:gsub("[^,]", "") + 1
  if count ~= select("#", ...) or count > 64 then
    check.fail("einsum: the equation names %d tensors, %s", count,
      count > 64 and "and the limit is 64" or "but got " .. select("#", ...))
  end
  for text in (inputs .. ","):gmatch("([^,]*),") do
    local x, name = operands[#terms + 1], "tensor " .. #terms + 1
    check.tensor("einsum", name, x)
    check.that(x:dtype() == operands[1]:dtype(), "einsum", name, operands[1]:dtype() .. ", as the first is", x)
    terms[#terms + 1] = term_of(x, text, name, sizes)
  end
  local all = table.concat(check.sorted_keys(sizes))
  local unnamed = only(DIGITS, all, true)
  output = output ~= "" and output:sub(3):gsub("%.%.%.", unnamed) or unnamed .. all:gsub(".", function(label)
    return #only(inputs, label, true) == 1 and label or ""
  end)
  check.that(only(output, all, false) == "" and not output:find("(.).*%1"), "einsum", "equation",
    "one whose result has only the tensors' letters, each once", equation)
  while terms[2] do
    local first, second = cheapest_pair(terms, sizes)
    local b, a, needed = table.remove(terms, second), table.remove(terms, first), output
    for _, term in ipairs(terms) do
      needed = needed .. term.labels
    end
    table.insert(terms, first, contracted(a, b, needed, sizes))
  end
  return (arranged(terms[1], output):reshape((shape_of(sizes, output))))
end

return {functions = functions}
