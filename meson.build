project('tide', 'c', version: '0.1.0', meson_version: '>=0.61',
        default_options: ['c_std=gnu11', 'optimization=3', 'warning_level=2'])

cc = meson.get_compiler('c')
fs = import('fs')
root = meson.project_source_root()
# Integer tensors wrap on overflow, and structs are often initialised in part.
add_project_arguments('-fwrapv', '-fno-math-errno', '-fno-semantic-interposition', '-Wno-missing-field-initializers',
                      '-DXXH_INLINE_ALL', '-DTIDE_VERSION="@0@"'.format(meson.project_version()), language: 'c')

# Files are found, not listed, so that a new op is one new folder. scripts/setup looks again on every run.
patterns = {
  'core': 'runtime/*.c kernels/*/*.c',
  'cuda': 'runtime/cuda/*.c',
  'binding': 'runtime/binding/*.c runtime/text/*.c',
  'program': 'runtime/program/*.c',
  'tide_kernel_sources': 'runtime/fault.h kernels/*/*.cu kernels/*/*.cuh kernels/*/*.h',
  'tide_lua_sources': 'lua/tide/*.lua lua/tide/*/*.lua types/*.lua',
}
found = {}
foreach group, pattern : patterns
  found += {group: run_command('sh', '-c', 'cd "$MESON_SOURCE_ROOT" && ls ' + pattern, check: true).stdout().split()}
endforeach

embedded = {}
foreach list : ['tide_kernel_sources', 'tide_lua_sources']
  pairs = list == 'tide_lua_sources' ? ['lua/argparse.lua=' + get_option('argparse')] : []
  foreach path : found[list]
    pairs += path + '=' + root / path
  endforeach
  embedded += {list: custom_target(list, output: list + '.c', command: [find_program('scripts/embed'), list, pairs],
                                   depend_files: found[list], capture: true)}
endforeach

# CUDA and OpenBLAS are loaded at run time, so only their headers are needed here.
toolkit = get_option('toolkit')
has_cuda = not get_option('gpu').disabled() and fs.exists(toolkit / 'include/cublasLt.h')
if has_cuda
  cuda_flags = ['-isystem', toolkit / 'include']
  cuda_major = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', args: cuda_flags).to_int() / 1000
  has_cuda = cuda_major >= 13
endif
if has_cuda
  gpu = declare_dependency(compile_args: [cuda_flags, '-DTIDE_CUDA_MAJOR="@0@"'.format(cuda_major)])
  gpu_sources = [found['cuda'], embedded['tide_kernel_sources']]
else
  assert(not get_option('gpu').enabled(), 'No CUDA Toolkit 13 or later in ' + toolkit)
  gpu = declare_dependency()
  gpu_sources = run_command('sh', '-c', 'cd "$MESON_SOURCE_ROOT" && ls runtime/no_cuda/*.c', check: true).stdout().split()
endif
summary('GPU back end', has_cuda ? 'CUDA from ' + toolkit : 'left out: no CUDA Toolkit 13 or later in ' + toolkit)
library_path = has_cuda ? toolkit / 'lib64' : ''

system = [dependency('openmp'), cc.find_library('m'), cc.find_library('dl')]
blas_headers = dependency('openblas').partial_dependency(compile_args: true, includes: true)
lua_headers = dependency('luajit').partial_dependency(compile_args: true, includes: true)

core = static_library('tide_core', found['core'], gpu_sources, dependencies: [system, gpu, blas_headers], pic: true)
binding = static_library('tide_binding', found['binding'], dependencies: [system, lua_headers], pic: true)

# Ops register themselves, so nothing refers to them and they must be linked whole.
shared_library('tide', link_whole: core, dependencies: system, build_rpath: library_path)
shared_module('tide_native', name_prefix: '', link_whole: [core, binding],
              dependencies: [system, dependency('jansson'), dependency('libpcre2-8')], build_rpath: library_path)

# The program needs only the C library and OpenMP, so it can be copied to a machine with no Lua.
built_in = []
foreach name : ['luajit-5.1', 'jansson', 'pcre2-8', 'edit', 'tinfo', 'bsd', 'md']
  built_in += cc.find_library(name, static: true)
endforeach
executable('tide', found['program'], embedded['tide_lua_sources'], link_whole: [core, binding],
           dependencies: [system, lua_headers, built_in], export_dynamic: true, build_rpath: library_path)

subdir('runtime/mpi')
