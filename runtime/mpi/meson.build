# The MPI plug-in, built against the local MPI because its ABI differs between vendors.
mpi = dependency('mpi', language: 'c', required: false)
if mpi.found()
  shared_module('tide_mpi', 'plugin.c', name_prefix: '', include_directories: '../..',
                dependencies: mpi.as_system(), install: true, install_dir: 'lib/tide')
endif
summary('MPI plug-in', mpi.found() ? 'built' : 'left out: no MPI was found, so tide refuses to run under mpirun')
