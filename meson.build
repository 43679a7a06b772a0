project('tide', 'c', 'cpp', version: '0.1.0', meson_version: '>=0.61',
        default_options: ['c_std=gnu11', 'optimization=3', 'warning_level=2'])

cc = meson.get_compiler('c')
fs = import('fs')
root = meson.project_source_root()
lua_module_only = get_option('lua_module_only')
# Integer tensors wrap on overflow, and structs are often initialised in part.
add_project_arguments('-fwrapv', '-fno-math-errno', '-fno-semantic-interposition', '-Wno-missing-field-initializers',
                      '-DXXH_INLINE_ALL', '-DTIDE_VERSION="@0@"'.format(meson.project_version()), language: 'c')
# RapidJSON is C++, but needs none of its library, so everything is linked as C.
add_project_arguments('-fwrapv', '-fno-exceptions', '-fno-rtti', '-DNDEBUG', language: 'cpp')

# Files are found, not listed, so that a new op is one new folder. scripts/setup looks again on every run.
patterns = {
  'core': 'runtime/*.c kernels/*/*.c',
  'cuda': 'runtime/cuda/*.c',
  'binding': 'lua/binding/*.c lua/binding/*.cpp runtime/text/*.c',
  'module': 'lua/module/*.c',
  'program': 'lua/program/*.c',
  'no_cuda': 'runtime/no_cuda/*.c',
  'tide_kernel_sources': 'runtime/fault.h runtime/dtype_table.h runtime/float8.h ' +
    'kernels/*/*.cu kernels/*/*.cuh kernels/*/*.h',
  'tide_lua_sources': 'lua/tide/*.lua lua/tide/*/*.lua types/*.lua examples/*.lua',
}
found = {}
foreach group, pattern : patterns
  found += {group: run_command('sh', '-c', 'cd "$MESON_SOURCE_ROOT" && ls ' + pattern, check: true).stdout().split()}
endforeach

embedded = {}
foreach list : ['tide_kernel_sources', 'tide_lua_sources']
  pairs = list == 'tide_lua_sources' and not lua_module_only ? ['lua/argparse.lua=' + get_option('argparse')] : []
  foreach path : found[list]
    pairs += path + '=' + root / path
  endforeach
  embedded += {list: custom_target(list, output: list + '.c', command: [find_program('scripts/embed'), list, pairs],
                                   depend_files: found[list], capture: true)}
endforeach

# CUDA, OpenBLAS and libcurl are loaded at run time, so only their headers are needed here.
toolkit = get_option('toolkit')
has_cuda = not get_option('gpu').disabled() and fs.exists(toolkit / 'include/cublasLt.h')
if has_cuda
  cuda_flags = ['-isystem', toolkit / 'include']
  cuda_version = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', args: cuda_flags).to_int()
  cuda_major = cuda_version / 1000
  has_cuda = cuda_version >= 12040
endif
if has_cuda
  cuda_flags += ['-isystem', toolkit / 'extras/CUPTI/include', '-DTIDE_CUDA_MAJOR="@0@"'.format(cuda_major),
                 '-DTIDE_TOOLKIT="@0@"'.format(toolkit)]
  gpu = declare_dependency(compile_args: cuda_flags)
  has_cupti = fs.exists(toolkit / 'include/cupti.h') or fs.exists(toolkit / 'extras/CUPTI/include/cupti.h')
  gpu_sources = [embedded['tide_kernel_sources']]
  foreach path : found['cuda']
    if path == 'runtime/cuda/solver.c' and not fs.exists(toolkit / 'include/cusolverDn.h')
      path = 'runtime/no_cuda/solver.c'
    endif
    gpu_sources += path == 'runtime/cuda/trace.c' and not has_cupti ? 'runtime/no_cupti/trace.c' : path
  endforeach
  library_path = ':'.join([toolkit / 'lib64', toolkit / 'extras/CUPTI/lib64'])
else
  assert(not get_option('gpu').enabled(), 'No CUDA Toolkit 12.4 or later in ' + toolkit)
  gpu = declare_dependency()
  gpu_sources = found['no_cuda']
  library_path = ''
endif
summary('GPU back end', has_cuda ? 'CUDA from ' + toolkit : 'left out: no CUDA Toolkit 12.4 or later in ' + toolkit)

system = [dependency('openmp'), cc.find_library('m'), cc.find_library('dl')]
blas_headers = dependency('openblas').partial_dependency(compile_args: true, includes: true)
lua_headers = dependency('luajit').partial_dependency(compile_args: true, includes: true)
curl_headers = dependency('libcurl').partial_dependency(compile_args: true, includes: true)
foreach header : ['dlpack/dlpack.h', 'xxhash.h']
  cc.has_header(header, required: true)
endforeach

core = static_library('tide_core', found['core'], gpu_sources, dependencies: [system, gpu, blas_headers], pic: true)
binding = static_library('tide_binding', found['binding'], embedded['tide_lua_sources'],
                         dependencies: [system, gpu, lua_headers, curl_headers, dependency('RapidJSON')], pic: true)

# Ops register themselves, so nothing refers to them and they must be linked whole. A shared object is never unloaded,
# because OpenMP's threads and DLPack's deleters may outlast its user.
linking = {'build_rpath': library_path, 'install_rpath': library_path, 'link_language': 'c'}
shared_module('tide_native', found['module'], name_prefix: '', link_whole: [core, binding], kwargs: linking,
              dependencies: [system, lua_headers, dependency('libpcre2-8'), dependency('libutf8proc'),
                             dependency('zlib'), dependency('libmd')],
              link_args: ['-Wl,-z,nodelete', '-Wl,-Bsymbolic'])

if not lua_module_only
  libtide = shared_library('tide', link_whole: core, dependencies: system, link_args: '-Wl,-z,nodelete',
                           kwargs: linking, version: meson.project_version(), install: true)
  install_headers('runtime/tide.h')
  import('pkgconfig').generate(name: 'tide', description: 'Tensors and GPU kernels', libraries: '-L${libdir} -ltide')
  executable('embed', 'examples/embed.c', include_directories: 'runtime', link_with: libtide)

  # The program needs only the C library, so it can be copied to a machine with no Lua.
  built_in = []
  foreach name : ['luajit-5.1', 'pcre2-8', 'utf8proc', 'z', 'edit', 'tinfo', 'bsd', 'md']
    built_in += cc.find_library(name, static: true)
  endforeach
  # All of OpenMP, so that OpenBLAS shares it, and starts after lua/program/threads.c has chosen its defaults.
  openmp = cc.get_id() == 'gcc' ? ['-Wl,--whole-archive,-l:libgomp.a,--no-whole-archive'] : []
  program = executable('tide', found['program'], link_whole: [core, binding], export_dynamic: true,
                       dependencies: [system, lua_headers, built_in], link_args: openmp, kwargs: linking, install: true)
  # For the Lua language server: .luarc.json names it.
  custom_target('kernel_types', output: 'kernel_types.lua', capture: true, build_by_default: true,
                command: [program, '--device', 'cpu', '-e', 'io.write((require "tide.help.kernel_types"))'])

  # The docs and sources beside the examples are also the text that train_gpt.lua learns by default.
  share = get_option('datadir') / 'tide'
  install_data('README.md', install_dir: share)
  foreach folder : ['docs', 'examples', 'kernels', 'lua', 'runtime', 'types']
    install_subdir(folder, install_dir: share)
  endforeach
endif

subdir('runtime/mpi')
