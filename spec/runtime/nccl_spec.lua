local mock_driver = require "spec.fixtures.mock_driver"
local mpirun = require "spec.fixtures.mpirun"
local support = require "spec.support"

describe("with a mock NCCL,", function()
  if not mock_driver.available then
    return pending("needs a C compiler and a build with CUDA")
  end
  local LOST = "NCCL lost its link to another rank: mock network error"
  local folder, settings

  setup(function()
    folder, settings = mock_driver.build "spec/runtime/mock_nccl.c"
    support.shell(("ln -s libcuda.so.1 %s/libnccl.so.2"):format(folder))
  end)

  -- Runs the code after two transfers, with `link` as rank 1's MOCK_LINK.
  local function job(link, code, before)
    local rank = ('[ $OMPI_COMM_WORLD_RANK = 1 ] && export %s; %s exec "$@"')
      :format(link and "MOCK_LINK=" .. link or "MOCK_SOUND=1", settings)
    local script = 'local tide = require "tide"; ' .. (before or "")
      .. "local x = tide.dist.all_reduce(tide.dist.all_reduce(tide.empty {4})) "
    return mpirun(2, "cuda", support.temporary_file(script .. code), "sh " .. support.temporary_file(rank) .. " $TIDE")
  end

  support.on_cpu("a sound link is closed at the end", function()
    assert.same({"destroyed\ndestroyed\n", 0}, {job(nil, "tide.sleep(0.1)")})
  end)

  support.on_cpu("the pool's cache is released before it starts", function()
    local _, status = job(nil, "assert(tide.memory().cached < 2 ^ 22)", "tide.empty {2 ^ 27}; ")
    assert.equal(0, status)
  end)

  support.on_cpu("a broken link ends the wait, every later one, and the job", function()
    local output, status = job("broken", [[
      if tide.dist.rank() == 1 then
        for _ = 1, 2 do print(pcall(tide.synchronize)) end
      end
      tide.dist.all_reduce(x)]])
    assert.same({1, 2}, {status, select(2, output:gsub("false\t[^\n]*" .. LOST, ""))}, output)
    assert.matches("tide: rank 1: [^\n]*all_reduce: " .. LOST, output)
  end)

  support.on_cpu("a rank that is stuck inside NCCL ends the job", function()
    local output, status = job("stuck", "")
    assert.equal(1, status, output)
    assert.matches("tide: rank 1: " .. LOST, output)
  end)
end)
