rockspec_format = "3.0"
package = "tide"
version = "dev-1"
source = {url = "."} -- for `luarocks make`, in a clone or an unpacked archive
description = {summary = "Tensors, gradients and GPU kernels for LuaJIT"}
supported_platforms = {"linux"}
dependencies = {"lua == 5.1"} -- and it must be LuaJIT
build = {
  type = "command",
  build_command = [[rm -rf build-rock &&
    meson setup build-rock -Dlua_module_only=true -Dtoolkit="${CUDA_HOME:-/usr/local/cuda}" && ninja -C build-rock]],
  install_command = [[cp build-rock/tide_native.so "$(LIBDIR)/tide.so" &&
    find build-rock -name tide_mpi.so -exec cp {} "$(LIBDIR)" \;]],
  copy_directories = {},
}
