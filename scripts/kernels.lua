-- Runs kernels/*/variants.lua, each of which calls a covering set of its folder's kernel variants. Under
-- `tide --compile-for TARGET` that compiles them with no GPU. Arguments name the folders to run; by default all.
local tide = require "tide"

local function randn(shape, dtype)
  return tide.randn(shape, {dtype = dtype, requires_grad = true})
end

local function both_ways(output)
  output:sum():backward()
end

local folders = {...}
if not folders[1] then -- those with a kernel, so that one whose variants were forgotten fails
  for folder in assert(io.popen "ls kernels/*/*.cu | cut -d/ -f2 | uniq"):lines() do
    folders[#folders + 1] = folder
  end
end
assert(folders[1], "run this from the repository's root")
for _, folder in ipairs(folders) do
  tide.deterministic(false)
  assert(loadfile("kernels/" .. folder .. "/variants.lua"))(randn, both_ways)
end
