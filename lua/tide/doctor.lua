-- `tide doctor`: what this machine has, and how to get what it lacks.
local native = require "tide.native"
local tide = require "tide"

local MPI_FOLDERS = {".", "runtime/mpi", "../lib/tide"} -- from the program: copied, built or installed
local problems

---@param status "ok"|"absent"|"PROBLEM" what is absent is not needed here, or only by some programs
---@param subject string
---@param finding string
---@param fix? string
local function report(status, subject, finding, fix)
  problems = problems + (status == "PROBLEM" and 1 or 0)
  print(("%-8s %-12s %s"):format(status, subject, finding))
  if fix then
    print((" "):rep(22) .. "fix: " .. fix)
  end
end

---@param subject string
---@param file string
---@param needed boolean
---@param fix string
---@return boolean found
local function check_library(subject, file, needed, fix)
  local path, reason = native.find_library(file)
  report(path and "ok" or needed and "PROBLEM" or "absent", subject, path or tostring(reason), not path and fix or nil)
  return path ~= nil
end

---@param build tide.Installation
---@return boolean usable
local function check_gpu(build)
  local cuda = build.cuda or "13"
  local driver_fix = ("install an NVIDIA driver that supports CUDA %s; nvidia-smi shows the version"):format(cuda)
  if not check_library("driver", "libcuda.so.1", false, "to use a GPU, " .. driver_fix) or not build.cuda then
    return false
  end
  local started, card, reason = pcall(native.gpu)
  if started and card then
    local text = "%s, sm_%d, %.1f GiB; the driver supports CUDA %s"
    report("ok", "card", text:format(card.name, card.architecture, card.memory / 2 ^ 30, native.cuda_version()))
    return true
  end
  reason = tostring(started and reason or card)
  if reason:find("no CUDA%-capable device") then
    report("absent", "card", reason, "to use a GPU, check CUDA_VISIBLE_DEVICES, or start the container with --gpus all")
  elseif reason:find("update the driver") or reason:find("too old") then
    report("PROBLEM", "driver", reason, driver_fix)
  elseif reason:find("tide needs sm_") then
    report("PROBLEM", "card", reason, "choose a newer card with CUDA_VISIBLE_DEVICES, or set TIDE_DEVICE=cpu")
  else
    report("PROBLEM", "card", reason, "see that nvidia-smi works and the card is free; after a driver update, reboot")
  end
  return false
end

---@param build tide.Installation
---@param has_gpu boolean
local function check_toolkit(build, has_gpu)
  local install = ("install CUDA Toolkit %s in %s, or add to LD_LIBRARY_PATH its "):format(build.cuda, build.toolkit)
  check_library("NVRTC", "libnvrtc.so." .. build.cuda, has_gpu, install .. "lib64")
  check_library("cuBLASLt", "libcublasLt.so." .. build.cuda, has_gpu, install .. "lib64")
  check_library("CUPTI", "libcupti.so." .. build.cuda, false, "to profile, " .. install .. "extras/CUPTI/lib64")
  check_library("NCCL", "libnccl.so.2", false, "for many GPUs, install libnccl2, or add its folder to LD_LIBRARY_PATH")
  local problem, fix = (build.cache_problem or ""):match("^(.*); (.*)$")
  report(not problem and "ok" or has_gpu and "PROBLEM" or "absent", "kernel cache", problem or build.cache, fix)
end

local function check_mpi()
  local finding = "tide_mpi.so is not beside the program, or in ../lib/tide from there"
  for _, folder in ipairs(MPI_FOLDERS) do
    local path, reason = native.find_library(("$ORIGIN/%s/tide_mpi.so"):format(folder))
    if path then
      return report("ok", "MPI plug-in", path)
    end
    finding = reason and not reason:find("tide_mpi.so: cannot open", 1, true) and reason or finding
  end
  report("absent", "MPI plug-in", finding, "to use mpirun, install libopenmpi-dev and openmpi-bin, and build again")
end

---@param device tide.Device
local function try_device(device)
  local ok, result = pcall(function()
    local x = tide.tensor({{1, 2}, {3, 4}}, {device = device})
    return (x + 1):matmul(x):sum():item()
  end)
  if ok and result == 74 then
    report("ok", device .. " trial", "a kernel and a matrix product ran")
  else
    local finding = ok and ("(x + 1) x sums to %s, not 74"):format(result) or tostring(result)
    report("PROBLEM", device .. " trial", finding, "fix any problem above; if there is none, report this as a bug")
  end
end

---@return integer # the exit status: 1 if there is a problem
return function()
  problems = 0
  local build = native.installation()
  report("ok", "tide", ("%s, with %s, by compiler %s"):format(native.version, jit.version, build.compiler))
  if build.cuda then
    report("ok", "GPU back end", ("built for CUDA %s from %s"):format(build.cuda, build.toolkit))
  else
    report(native.find_library("libcuda.so.1") and "PROBLEM" or "absent", "GPU back end", "left out of this build",
      "to use a GPU, install CUDA Toolkit 12.4 or later in /usr/local/cuda or $CUDA_HOME, and run scripts/setup again")
  end
  local has_gpu = check_gpu(build)
  if build.cuda then
    check_toolkit(build, has_gpu)
  end
  local has_blas = check_library("OpenBLAS", "libopenblas.so.0", not has_gpu,
    "for matrix products on the CPU, install the libopenblas0-openmp package")
  check_library("libcurl", "libcurl.so.4", false, "to download models, install the libcurl4 package")
  check_mpi()
  if has_blas then
    try_device("cpu")
  end
  if has_gpu then
    try_device("cuda")
  end
  local verdict = problems == 1 and "1 problem" or problems .. " problems"
  print(problems == 0 and "tide is ready, on " .. (has_gpu and "the GPU" or "the CPU") or verdict)
  return problems == 0 and 0 or 1
end
