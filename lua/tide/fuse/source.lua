-- Writes a program as the body of a kernel: kernels/elementwise/elementwise.cu, or kernels/rows/rows.cu if it has rows.
local cuda = require "tide.trace.cuda"
local trace = require "tide.trace"

local is_reduction = trace.is_reduction

---For each reduction, its total in kernels/rows/totals.cuh, and how that is read. $ is the type, and # the divisor.
local TOTALS = {
  row_sum = {"Sum<$>", "over(1)"}, row_mean = {"Sum<$>", "over(p.length)"},
  row_max = {"Extreme<$, true>", "best"}, row_min = {"Extreme<$, false>", "best"},
  row_sum_exp = {"Exponentials<$>", "sum"}, row_norm = {"Squares<$, false>", "root_over(1)"},
  row_rms = {"Squares<$, false>", "root_over(p.length)"},
  row_var = {"Squares<$, true>", "over(#)"}, row_std = {"Squares<$, true>", "root_over(#)"},
}

local SCALINGS = {mul_backward = 1, div_backward_x = 1, div = 2} -- the place of the factor or divisor
local BUILTINS = {column = function() return "column" end, length = function() return "p.length" end}

---@class tide.KernelSource
---@field body string
---@field passes? {reductions: integer, rounds: integer, last_pass: integer, operations: integer, summed: integer}
---if it has rows

---Finds sum(exp(x - max(x))), which need not wait for the maximum.
---@param node tide.TraceNode
---@return tide.TraceNode?
local function online_sum(node)
  local shifted = node.op == "row_sum" and node[1].op == "exp" and node[1][1]
  if not shifted or shifted.op ~= "sub" then
    return nil
  end
  local largest = shifted[2].op == "detach" and shifted[2][1] or shifted[2]
  if largest.op == "row_max" and largest[1] == shifted[1] and cuda.type(largest.dtype) == node.dtype then
    local f = node.graph:functions()
    return f.where(f.eq(largest, -math.huge), 0 / 0, f.row_sum_exp(largest[1]))
  end
end

---A gradient guards against a factor that is not finite, and a division against a divisor near the ends of the range.
---Those tests would be a third of a typical kernel, and an ordinary number needs none.
---@param roots tide.TraceNode[]
---@param fast table<tide.TraceNode, boolean>
---@return tide.TraceNode[]
local function without_guards(roots, fast)
  return trace.rewritten(roots, function(node, original)
    local at = SCALINGS[node.op]
    local factor = at and node[at]
    local divides = node.op ~= "mul_backward"
    if not factor or factor.op ~= "number" or divides and not (fast[original] and factor.dtype == "f32") then
      return nil
    elseif divides then
      factor = node.graph:node("reciprocal", "f32", "f32", trace.NUMBER, factor)
      factor.common = "f32"
    end
    local product = node.graph:node("mul", node.common, node.dtype, node.priority, node[3 - at], factor)
    product.common, product.discontinuous = node.common, product.discontinuous or node.discontinuous
    return product
  end)
end

---@param nodes tide.TraceNode[]
---@return table<tide.TraceNode, integer> # how many rounds of reductions must come before each
local function rounds_before(nodes)
  local rounds = {}
  for _, node in ipairs(nodes) do
    rounds[node] = 0
    for _, operand in ipairs(node) do
      rounds[node] = math.max(rounds[node], rounds[operand] + (is_reduction(node) and 1 or 0))
    end
  end
  return rounds
end

---Gives each reduction a total. Those of one operand share one where they can.
---@param nodes tide.TraceNode[]
---@return {name: string, type: string, held: string, operand: tide.TraceNode}[] totals
---@return table<tide.TraceNode, string> # the expression of each reduction
local function assign_totals(nodes)
  local totals, by_key, reads, has_exponentials = {}, {}, {}, {}
  for _, node in ipairs(nodes) do
    if node.op == "row_sum_exp" then
      has_exponentials[node[1]] = cuda.type(node[1].dtype) == node.dtype
    end
  end
  for _, node in ipairs(nodes) do
    if is_reduction(node) then
      local held = trace.kind(node.dtype) == "real" and cuda.type(node.dtype) or "i64"
      local total = TOTALS[node.op == "row_max" and has_exponentials[node[1]] and "row_sum_exp" or node.op]
      local type = total[1]:gsub("%$", held)
      local key = ("%s %p"):format(type, node[1])
      if not by_key[key] then
        by_key[key] = {name = "r" .. #totals, type = type, held = held, operand = node[1]}
        totals[#totals + 1] = by_key[key]
      end
      local divisor = ("fmax(%s(p.length) - %s(%a), %s(0))"):format(held, held, tonumber(node.detail) or 0, held)
      reads[node] = by_key[key].name .. "[i]." .. TOTALS[node.op][2]:gsub("#", divisor)
    end
  end
  return totals, reads
end

---@param values tide.TraceNode[]
---@param outputs {dtype: tide.Dtype}[]
---@return table<tide.TraceNode, boolean>
local function approximable(values, outputs)
  local wide = {}
  for k, output in ipairs(outputs) do
    wide[#wide + 1] = cuda.type(output.dtype) == output.dtype and values[k] or nil
  end
  return cuda.approximable(trace.sorted(values), wide)
end

---@alias tide.Statement {[1]: tide.TraceNode, [2]: string} a node, and the statement that takes its name

---The compiler would compute a row's own values again for each element, so they are computed before the pass.
---@param passes tide.Statement[][]
---@param spanning table<tide.TraceNode, boolean>
---@return tide.TraceNode[] # those that the passes use
local function values_of_rows(passes, spanning)
  local roots, stops, found = {}, {}, {}
  for pass = 0, #passes do
    for _, use in ipairs(passes[pass]) do
      roots[#roots + 1] = use[1]
    end
  end
  for node, spans in pairs(spanning) do
    stops[node] = not spans
  end
  for _, node in ipairs(trace.sorted(roots, stops)) do
    found[#found + 1] = stops[node] and node[1] and node or nil
  end
  return found
end

---@param uses tide.Statement[]
---@param fast table<tide.TraceNode, boolean>
---@param known table<tide.TraceNode, string>
---@return string
local function statements(uses, fast, known)
  local roots = {}
  for i, use in ipairs(uses) do
    roots[i] = use[1]
  end
  local declarations, names = cuda.statements(roots, BUILTINS, fast, known)
  for i, use in ipairs(uses) do
    names[i] = use[2]:format(names[i])
  end
  return declarations .. " " .. table.concat(names, " ")
end

---@param program tide.FusedProgram
---@param outputs {dtype: tide.Dtype, single: boolean}[] `single` is for one value a row
---@param singles table<tide.TraceNode, boolean> the same of the inputs
---@param ordinary boolean as `are_ordinary` says of the numbers
---@return tide.KernelSource
local function write(program, outputs, singles, ordinary)
  local values, summed, has_rows = trace.rewritten(program.roots, online_sum), 0, false
  for k, root in ipairs(values) do
    if root.op == "sum_rows" then
      summed = summed + 2 ^ (k - 1)
    elseif root.op == "cast" and root.dtype == outputs[k].dtype and not root.discontinuous then
      values[k] = root[1] -- the store rounds it anyway
    end
    has_rows = has_rows or outputs[k].single
  end
  values = ordinary and without_guards(values, approximable(values, outputs)) or values
  local nodes = trace.sorted(values)
  local totals, known = assign_totals(nodes)
  local before, fast = rounds_before(nodes), approximable(values, outputs)
  for macro, leaves in pairs {INPUT = program.tensors, NUMBER = program.numbers} do
    for k, leaf in ipairs(leaves) do
      known[leaf] = ("%s(%d, %s)"):format(macro, k - 1, cuda.type(leaf.dtype))
    end
  end
  for _, node in ipairs(nodes) do
    has_rows = has_rows or BUILTINS[node.op] ~= nil
  end

  local passes, finish, rounds, last_pass, text = {}, {}, 0, 0, {}
  for slot, total in ipairs(totals) do
    rounds = math.max(rounds, before[total.operand] + 1)
    text[slot] = ("Reduction<%d, %s> %s;"):format(slot - 1, total.type, total.name)
  end
  for k, value in ipairs(values) do
    last_pass = math.max(last_pass, rounds - 1, outputs[k].single and 0 or before[value])
  end
  for pass = 0, last_pass do
    passes[pass] = {totals = ""}
  end
  for _, total in ipairs(totals) do
    local pass = passes[before[total.operand]]
    pass[#pass + 1], pass.totals = {total.operand, total.name .. ".next[i] = %s;"}, pass.totals .. ", " .. total.name
  end
  for k, value in ipairs(values) do
    table.insert(outputs[k].single and finish or passes[last_pass], {value, ("OUTPUT(%d, %%s)"):format(k - 1)})
  end
  if program.is_inlined or not (has_rows or totals[1] or summed > 0) then
    return {body = statements(passes[0], fast, known)}
  end

  local spanning, operations = trace.spanning(nodes, function(leaf) return not singles[leaf] end), 0
  for _, node in ipairs(nodes) do
    operations = operations + (spanning[node] and node.common and 1 or 0)
  end
  local of_rows = values_of_rows(passes, spanning)
  for pass = 0, last_pass do
    local ready = {}
    for k, node in ipairs(of_rows) do
      if before[node] == pass then
        ready[#ready + 1] = {node, ("h%d[i] = %%s;"):format(k), name = ("h%d[i %% TEAM_ROWS]"):format(k)}
        text[#text + 1] = ("%s h%d[TEAM_ROWS];"):format(cuda.type(node.dtype), k)
      end
    end
    text[#text + 1] = ready[1] and ("row.each(EACH { %s });"):format(statements(ready, fast, known))
    for _, use in ipairs(ready) do
      known[use[1]] = use.name
    end
    text[#text + 1] = ("if (!row.pass<%d>(EACH { %s }%s)) return;"):format(pass, statements(passes[pass], fast, known),
      passes[pass].totals)
  end
  text[#text + 1] = ("row.finish(EACH { %s });"):format(statements(finish, fast, known))
  return {
    body = table.concat(text, " "),
    passes = {reductions = #totals, rounds = rounds, last_pass = last_pass, operations = operations, summed = summed},
  }
end

---@param program tide.FusedProgram
---@param numbers number[]
---@return boolean # whether every number that scales something is far from overflow, and every divisor from 0
local function are_ordinary(program, numbers)
  for _, node in ipairs(program.numbers[1] and program.nodes or {}) do
    local factor = node[SCALINGS[node.op]]
    local size = factor and factor.op == "number" and math.abs(numbers[factor.detail])
    if size and (size ~= size or size > 2 ^ 100 or size < 2 ^ -100 and node.op ~= "mul_backward") then
      return false
    end
  end
  return true
end

return {write = write, are_ordinary = are_ordinary}
