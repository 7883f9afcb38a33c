# shardcheck_add_mpi_test(NAME name RANKS n ... COMMAND target [argument ...])
# Adds the ctest test `name.n` for each n, which runs the target under `mpiexec -n n`.
function(shardcheck_add_mpi_test)
  if(NOT MPI_CXX_FOUND)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 0 arg "" NAME "RANKS;COMMAND")
  list(POP_FRONT arg_COMMAND target)
  # All ranks are on this host, so neither the launcher nor a transport needs to leave loopback.
  set(loopback HYDRA_IFACE=lo UCX_TLS=self,sm FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo
               NCCL_SOCKET_IFNAME=lo OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo)
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${arg_NAME}.${ranks}
             COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${MPIEXEC_PREFLAGS}
                     "$<TARGET_FILE:${target}>" ${arg_COMMAND})
    set_tests_properties(${arg_NAME}.${ranks} PROPERTIES
      PROCESSORS ${ranks} LABELS mpi ENVIRONMENT "${loopback}")
  endforeach()
endfunction()
