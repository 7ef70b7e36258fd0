# The programs that run under mpirun. The library itself has no use for MPI.
find_package(MPI 3 COMPONENTS C QUIET)
if(NOT MPI_C_FOUND)
  message(NOTICE "No MPI was found, so the tests and the example that need it are left out")
endif()

function(add_mpi_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE fulmen::fulmen MPI::MPI_C)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                           BUILD_RPATH_USE_ORIGIN ON)
endfunction()

# Open MPI must be told to run as root and on fewer cores than ranks: version 4 by OMPI_MCA_rmaps
# and 5 by PRTE_MCA_rmaps. Its messages stay in shared memory, in a way that containers allow.
function(add_mpi_test name ranks program)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                                $<TARGET_FILE:${program}> ${ARGN})
  set(environment
      OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_mpi_yield_when_idle=1
      OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_btl_vader_single_copy_mechanism=none
      OMPI_MCA_oob_tcp_if_include=lo OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 300
                                          RUN_SERIAL ON)
endfunction()
