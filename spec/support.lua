-- What the specs share: seeded random inputs, and the comparison of an op with its reference.
local array = require "spec.reference.array"
local assert = require "luassert"
local busted = require "busted"
local tide = require "tide"

local support = {}

support.FLOATS = {"f64", "f32", "bf16", "f16"}
-- Relative to the size of the whole result: a few roundings of the dtype.
support.TOLERANCE = {f64 = 1e-9, f32 = 2e-5, f16 = 4e-3, bf16 = 3e-2}
support.has_gpu = os.getenv("TIDE_DEVICE") ~= "cpu" and tide.gpu() ~= nil

local temporary_files, temporary_folders = {}, {}

busted.subscribe({"file", "end"}, function()
  while temporary_folders[1] do
    os.execute(("rm -rf '%s'"):format(table.remove(temporary_folders)))
  end
  return nil, true -- lets the other subscribers run
end)

local function spec_on(device, name, body)
  if device == "cuda" and not support.has_gpu then
    return busted.pending(name .. " #cuda")
  end
  busted.it(name .. " #" .. device, function()
    tide.default_device(device)
    tide.deterministic(false)
    tide.seed(1)
    math.randomseed(#name)
    local ok, problem = xpcall(body, debug.traceback, device)
    while temporary_files[1] do
      os.remove(table.remove(temporary_files))
    end
    if not ok then
      error(problem, 0)
    end
    tide.synchronize()
  end)
end

function support.on_cpu(name, body)
  spec_on("cpu", name, body)
end

function support.on_gpu(name, body)
  spec_on("cuda", name, body)
end

function support.on_both(name, body)
  spec_on("cpu", name, body)
  spec_on("cuda", name, body)
end

function support.pick(list)
  return list[math.random(#list)]
end

function support.maybe(value)
  return math.random() < 0.5 and value or nil
end

function support.shape(rank, most)
  local shape = {}
  for dim = 1, rank do
    shape[dim] = math.random(most or 4)
  end
  return shape
end

function support.joined(leading, ...)
  local shape = {unpack(leading)}
  for _, size in ipairs {...} do
    shape[#shape + 1] = size
  end
  return shape
end

-- A random shape that broadcasts to this one.
function support.broadcastable(shape)
  local other = {unpack(shape, math.random(#shape + 1))}
  for dim, size in ipairs(other) do
    other[dim] = support.pick {1, size}
  end
  return other
end

function support.i32(values)
  return tide.tensor(values, {dtype = "i32"})
end

function support.random(shape, low, high)
  low, high = low or -2, high or 2
  return array.build(shape, function()
    return low + math.random() * (high - low)
  end)
end

-- An array that becomes a tensor of this dtype, and gets no gradient.
function support.integers(shape, low, high, dtype)
  local a = array.build(shape, function()
    return math.random(low, high)
  end)
  a.dtype = dtype or "i64"
  return a
end

function support.to_array(x)
  return {shape = x:shape(), data = x:detach():to("cpu"):to("f64"):reshape({x:numel()}):totable()}
end

-- The same values as a random view: as they are, transposed in memory, or sliced out of a larger tensor full of NaN.
function support.strided(x)
  local kind, rank = math.random(3), x:rank()
  if kind == 1 or rank == 0 then
    return x
  elseif kind == 2 then
    local dim = math.random(rank)
    return x:transpose(dim, rank):contiguous():transpose(dim, rank)
  end
  local dim, first, step, shape = math.random(rank), math.random(2), math.random(2), x:shape()
  shape[dim] = shape[dim] * step + 2
  local larger = tide.full(shape, 0 / 0, {dtype = x:dtype(), device = x:device()})
  return larger:narrow(dim, first, x:size(dim), step):copy_(x)
end

function support.to_tensor(a, dtype)
  return support.strided(tide.tensor(a.data, {dtype = "f64"}):reshape(a.shape):to(a.dtype or dtype))
end

local function largest(values)
  local size = 0
  for _, value in ipairs(values) do
    size = math.abs(value) < math.huge and math.max(size, math.abs(value)) or size
  end
  return size
end

-- `least` is the size below which a result counts as zero.
function support.close(actual, expected, tolerance, what, least)
  assert.same(expected.shape, actual.shape, what)
  local size = math.max(largest(expected.data), least or 1e-3)
  for i, value in ipairs(expected.data) do
    local got = actual.data[i]
    if not (got == value or got ~= got and value ~= value or math.abs(got - value) <= tolerance * size) then
      local shape = table.concat(actual.shape, ",")
      error(("%s: element %d of [%s] is %.9g, expected %.9g"):format(what, i, shape, got, value), 2)
    end
  end
end

local function weighted(outputs, weights)
  local total = 0
  for i, weight in pairs(weights) do
    total = total + array.sum(weight.data, function(w, at)
      return math.abs(outputs[i].data[at]) < math.huge and w * outputs[i].data[at] or 0
    end)
  end
  return total
end

local function random_sign()
  return math.random(2) * 2 - 3
end

-- The slopes of `loss` along directions that between them move every element of `data`: as `grad` has them, and by
-- central differences. In a small input each element is a direction; in a larger one several share it.
local function slopes(loss, data, grad)
  local directions, step, got, wanted = math.min(#data, 16), 1e-6, {}, {}
  for direction = 1, directions do
    local original, signs, sides = {}, {}, {}
    got[direction] = 0
    for at = direction, #data, directions do
      original[at], signs[at] = data[at], random_sign()
      got[direction] = got[direction] + signs[at] * grad[at]
    end
    for side, shift in ipairs {step, -step, 0} do
      for at, value in pairs(original) do
        data[at] = value + signs[at] * shift
      end
      sides[side] = shift ~= 0 and loss()
    end
    wanted[direction] = (sides[1] - sides[2]) / (2 * step)
  end
  return {shape = {directions}, data = got}, {shape = {directions}, data = wanted}
end

-- Checks an op's outputs against the reference's, and its gradients against central differences of the reference.
-- Inputs are arrays, which the op gets as strided tensors of `dtype`, or other values, which both get as they are.
function support.agrees(what, dtype, op, reference, ...)
  local count, arrays, tensors = select("#", ...), {...}, {...}
  local tolerance, tracked = support.TOLERANCE[dtype], {}
  what = what .. " in " .. dtype
  for i = 1, count do
    if type(arrays[i]) == "table" and arrays[i].data then
      tensors[i] = support.to_tensor(arrays[i], dtype)
      tensors[i].requires_grad = not arrays[i].dtype
      tracked[#tracked + 1] = tensors[i].requires_grad and i or nil
      arrays[i] = support.to_array(tensors[i])
    end
  end
  local outputs, total, weights = {op(unpack(tensors, 1, count))}, nil, {}
  local expected = {reference(unpack(arrays, 1, count))}
  assert.equal(#expected, #outputs, what)
  for i, output in ipairs(outputs) do
    support.close(support.to_array(output), expected[i], tolerance, what .. ", output " .. i, 0.3)
    if support.TOLERANCE[output:dtype()] then -- even one with no gradient counts in the reference's loss
      local weight = support.to_tensor(array.build(output:shape(), function()
        return random_sign() * (0.5 + 1.5 * math.random())
      end), output:dtype())
      weights[i] = support.to_array(weight)
      total = (output:isfinite():where(output, 0) * weight):sum() + (total or 0)
    end
  end
  if total and total.requires_grad then
    total:backward()
  end
  local function loss()
    return weighted({reference(unpack(arrays, 1, count))}, weights)
  end
  local got, wanted, overall = {}, {}, 0
  for _, i in ipairs(tracked) do
    local grad = support.to_array(tensors[i].grad or tide.zeros_like(tensors[i]))
    got[i], wanted[i] = slopes(loss, arrays[i].data, grad.data)
    overall = math.max(overall, largest(wanted[i].data))
  end
  -- Each error is relative to its gradient. One whose terms cancel is left with their roundings, and the other inputs'
  -- gradients show how large those terms are.
  local least = math.max(overall / 8, dtype == "f64" and 0.1 or 0.01) -- in f64, the differences' own error
  for _, i in ipairs(tracked) do
    support.close(got[i], wanted[i], math.max(2 * tolerance, 1e-6), what .. ", gradient " .. i, least)
  end
end

function support.relative_error(actual, expected)
  actual, expected = actual:detach():to("f64"), expected:detach():to("f64", actual:device())
  assert.same(expected:shape(), actual:shape())
  local difference = actual:eq(expected):where(0, actual - expected)
  return (difference:norm() / expected:isfinite():where(expected, 0):norm():maximum(1e-3)):item()
end

function support.near(actual, expected, tolerance, what)
  local error = support.relative_error(actual, expected)
  assert.is_true(error <= tolerance, ("%s: relative error %g is above %g"):format(what or "result", error, tolerance))
end

-- Outputs, then gradients, of an op under a fixed seed. `convert` makes each input from the one given.
function support.results(op, inputs, convert)
  local tensors, tracked, differentiable, grads = {}, {}, {}, {}
  for i, input in ipairs(inputs) do
    tensors[i] = convert(input:detach())
    tensors[i].requires_grad = support.TOLERANCE[tensors[i]:dtype()] ~= nil
    tracked[#tracked + 1] = tensors[i].requires_grad and tensors[i] or nil
  end
  tide.seed(2)
  local results = {op(unpack(tensors))}
  for i, output in ipairs(results) do
    if tracked[1] and support.TOLERANCE[output:dtype()] then
      assert.is_true(output.requires_grad, ("output %d has no gradient"):format(i))
      local options = {device = output:device(), generator = tide.Generator(#grads)}
      local grad = (tide.randint(-64, 64, output:shape(), options) + 0.5) / 32 -- never 0, and exact in every dtype
      differentiable[#grads + 1], grads[#grads + 1] = output, support.strided(grad:to(output:dtype()))
    end
  end
  for _, grad in ipairs(grads[1] and tide.grad(differentiable, tracked, {grads = grads}) or {}) do
    results[#results + 1] = grad
  end
  return results
end

function support.attention_results(options, q, k, v)
  return support.results(function(a, b, c)
    return tide.attention(a, b, c, options)
  end, {q, k, v}, tide.detach)
end

function support.exact_on_cpu(x)
  return x:to("cpu"):to(support.TOLERANCE[x:dtype()] and "f64" or x:dtype())
end

-- For sizes that Lua is too slow for: the GPU against the CPU in f64, which the references vouch for.
function support.matches_cpu(what, tolerance, op, ...)
  local actual = support.results(op, {...}, support.strided)
  for i, expected in ipairs(support.results(op, {...}, support.exact_on_cpu)) do
    support.near(actual[i], expected, tolerance, ("%s, result %d"):format(what, i))
  end
end

-- Checks that a call fails with a message that has each piece of text.
function support.fails(fn, ...)
  local ok, message = pcall(function()
    fn()
    tide.synchronize()
  end)
  assert.is_false(ok, "it did not fail with: " .. (...))
  for _, text in ipairs {...} do
    assert.matches(text, message, 1, true)
  end
end

function support.temporary_file(contents)
  local path = os.tmpname()
  table.insert(temporary_files, path)
  local file = assert(io.open(path, "wb"))
  file:write(contents or "")
  file:close()
  return path
end

-- An empty folder, which lasts until the end of the spec file.
function support.temporary_folder()
  table.insert(temporary_folders, (support.shell("mktemp -d"):match("[^\n]+")))
  return temporary_folders[#temporary_folders]
end

function support.read_file(path)
  local file = assert(io.open(path, "rb"))
  local contents = file:read("*a")
  file:close()
  return contents
end

-- Runs a shell command in which $TIDE is the program, and gives its output and its exit status.
function support.shell(command)
  local process = assert(io.popen(("TIDE='%s'; { %s\n} 2>&1; echo \"status $?\""):format(_G.TIDE_PROGRAM, command)))
  local output, status = process:read("*a"):match("^(.*)status (%d+)\n$")
  process:close()
  return output, tonumber(status)
end

return support
