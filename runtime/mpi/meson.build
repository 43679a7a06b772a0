# The MPI plug-in, built against the local MPI because its ABI differs between vendors.
