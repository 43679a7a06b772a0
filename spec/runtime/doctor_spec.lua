local mock_driver = require "spec.fixtures.mock_driver"
local support = require "spec.support"
local tide = require "tide"

local function contains(output, ...)
  for _, text in ipairs {...} do
    assert.matches(text, output, 1, true)
  end
end

describe("the program", function()
  it("shows its version and its help", function()
    assert.same({"tide " .. tide.version .. "\n", 0}, {support.shell "$TIDE --version"})
    local output, status = support.shell "$TIDE --help"
    contains(output, "Usage: tide", "doctor", "--device", "--version")
    assert.equal(0, status)
  end)

  it("lets idle threads sleep, unless told otherwise", function()
    local show = "unset GOMP_SPINCOUNT OMP_WAIT_POLICY; OMP_DISPLAY_ENV=verbose %s $TIDE --version"
    contains(support.shell(show:format ""), "GOMP_SPINCOUNT = '0'")
    contains(support.shell(show:format "OMP_WAIT_POLICY=active"), "OMP_WAIT_POLICY = 'ACTIVE'")
  end)
end)

describe("tide doctor", function()
  it("finds this machine ready", function()
    local output, status = support.shell "$TIDE doctor"
    contains(output, tide.version, "driver", "OpenBLAS", "MPI plug-in", "tide is ready")
    assert.matches("ok +" .. (support.has_gpu and "cuda" or "cpu") .. " trial", output)
    assert.equal(0, status)
  end)
end)

describe("with a mock driver,", function()
  if not mock_driver.available then
    return pending("needs a C compiler and a build with CUDA")
  end
  local folder, usual

  setup(function()
    folder, usual = mock_driver.build()
  end)

  local function run(settings, arguments)
    return support.shell(("%s %s $TIDE %s"):format(usual, settings, arguments))
  end
  local TWO_TENSORS = "-e 'print(tide.ones {1}:device(), tide.ones {1}:device())'"

  for _, case in ipairs {
    {"an old driver", "MOCK_VERSION=12040", "driver supports CUDA 12", "install an NVIDIA driver"},
    {"an old card", "MOCK_MAJOR=7", "Mock card is sm_70, and tide needs sm_80", "choose a newer card"},
    {"a broken driver", "MOCK_INIT=803", "cuInit failed: mock failure", "nvidia-smi"},
  } do
    local name, settings, cause, fix = unpack(case)
    it(name .. " gets one warning, and the doctor's advice", function()
      local output, status = run(settings, TWO_TENSORS)
      assert.matches("^tide: using the CPU, because [^\n]+\ncpu\tcpu\n$", output)
      contains(output, cause)
      assert.equal(0, status)
      assert.same({"cpu\tcpu\n", 0}, {run(settings, "--device cpu " .. TWO_TENSORS)})
      for arguments, advice in pairs {["--device cuda -e ''"] = "no GPU to use", doctor = fix} do
        output, status = run(settings, arguments)
        contains(output, cause, advice)
        assert.equal(1, status)
      end
    end)
  end

  it("a machine with no card gets no warning", function()
    assert.same({"cpu\tcpu\n", 0}, {run("MOCK_INIT=100", TWO_TENSORS)})
    local output, status = run("MOCK_INIT=100", "doctor")
    contains(output, "CUDA_VISIBLE_DEVICES", "tide is ready, on the CPU")
    assert.equal(0, status)
  end)

  it("the pool stops at the card's size, though the driver would go on", function()
    local grow = [[-e 'local function mib(count) return tide.empty({count * 2 ^ 20}, {dtype = "u8"}) end
      for size = 20, 300, 4 do mib(size) end
      print(tide.memory().peak_reserved <= 2 ^ 30, mib(980):numel() / 2 ^ 20, pcall(mib, 1100))']]
    assert.matches("^true\t980\tfalse\t[^\n]*out of memory on cuda", (run("", grow)))
  end)

  it("the pool's cache makes way for a kernel's module", function()
    local code = [[-e 'local x = tide.empty {8}; tide.empty {2 ^ 27}; x:exp(); print(tide.memory().cached < 2 ^ 22)']]
    assert.same({"true\n", 0}, {run("TIDE_POOL=on MOCK_MODULE_MIB=100", code)})
    assert.matches("cuModuleLoadData failed", (run("TIDE_POOL=on MOCK_MODULE_MIB=1", code)))
  end)

  it("TIDE_EMULATE makes the card an older one", function()
    local code = "-e 'tide.ones {1}; print(tide.gpu().architecture)'"
    assert.same({"86\n", 0}, {run("TIDE_EMULATE=sm_86 MOCK_MODULE_MIB=100", code)})
    contains(support.shell(("cat %s/cache/*"):format(folder)), ".target sm_86")
    contains(run("TIDE_EMULATE=sm_120", code), "TIDE_EMULATE must name a card up to sm_89")
    contains(run("TIDE_EMULATE=86", code), "TIDE_EMULATE must be sm_80")
  end)

  it("the doctor reports the card, a library that does not load, a bad cache and a failed trial", function()
    local broken = ("%s/libcublasLt.so.%s"):format(folder, require "tide.native".installation().cuda)
    assert(io.open(broken, "w")):close()
    local output, status = run("TIDE_CACHE=" .. broken .. "/cache", "doctor")
    os.remove(broken)
    contains(output, "Mock card, sm_90, 1.0 GiB", "LD_LIBRARY_PATH its lib64", "Not a directory", "3 problems")
    for _, subject in ipairs {"cuBLASLt", "kernel cache", "cuda trial"} do
      assert.matches("PROBLEM +" .. subject .. "[^\n]+\n +fix: ", output)
    end
    assert.equal(1, status)
  end)
end)
