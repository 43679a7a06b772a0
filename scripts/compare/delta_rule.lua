-- For delta_rule.py: each file has inputs, and another library's output for them. Prints that output's error and
-- tide's, against the CPU in f64.
local tide = require "tide"

local function output(x)
  local options = {decay = x.decay, scale = x.q:size(-1) ^ -0.5, beta = x.beta, unit = x.beta and true}
  return (x.beta and tide.delta_rule or tide.linear_attention)(x.q, x.k, x.v, options)
end

local agrees = true
for _, path in ipairs(arg) do
  local given, exact = tide.load(path), {}
  for name, x in pairs(given) do
    exact[name] = x:to("cpu"):to("f64")
  end
  local expected = output(exact)
  local function error_of(out)
    return ((out:to("cpu"):to("f64") - expected):norm() / expected:norm()):item()
  end
  local own, other = error_of(output(given)), error_of(given.peer)
  print(("%s\terror\ttide %.2e\tfla %.2e\tratio %.2f"):format(path:match("[^/]*$"), own, other, own / other))
  agrees = agrees and own < math.huge and (other ~= other or own <= 2 * other)
end
os.exit(agrees, true)
