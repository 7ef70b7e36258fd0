file(GLOB_RECURSE sources CONFIGURE_DEPENDS c/*.c)
list(FILTER sources EXCLUDE REGEX "/harness/gpu_[a-z]+\\.c$")
set(support ${sources})
list(FILTER sources INCLUDE REGEX "/test_[^/]+\\.c$")
list(REMOVE_ITEM support ${sources})

# As objects, which the emulated programs link too.
find_package(Threads REQUIRED)
add_library(test_helpers OBJECT ${support})
target_include_directories(test_helpers PUBLIC c ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(test_helpers PUBLIC _DEFAULT_SOURCE)
target_link_libraries(test_helpers PUBLIC OpenMP::OpenMP_C Threads::Threads m)
add_library(test_cases OBJECT ${sources})
target_link_libraries(test_cases PUBLIC test_helpers)

add_library(test_support STATIC)
target_link_libraries(test_support PUBLIC test_helpers fulmen)
if(TARGET gpu_runtime)
  target_sources(test_support PRIVATE c/harness/gpu_cuda.c)
  target_link_libraries(test_support PUBLIC gpu_runtime)
else()
  target_sources(test_support PRIVATE c/harness/gpu_none.c)
endif()
add_executable(fulmen_tests)
target_link_libraries(fulmen_tests PRIVATE test_cases test_support)
# Beside the library, so that the two files can be copied to another machine.
set_target_properties(fulmen_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                              BUILD_RPATH_USE_ORIGIN ON)
# Threads that spin while they wait would starve the other shards.
foreach(shard RANGE 1 4)
  add_test(NAME kernels_${shard} COMMAND fulmen_tests --shard ${shard} 4)
  set_tests_properties(kernels_${shard} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

if(FULMEN_EMULATE)
  add_subdirectory(emulator EXCLUDE_FROM_ALL)
endif()

if(TARGET gpu_runtime)
  file(GLOB sources CONFIGURE_DEPENDS gpu_ranks/*.c)
  add_executable(fulmen_gpu_ranks ${sources})
  target_compile_definitions(fulmen_gpu_ranks PRIVATE _DEFAULT_SOURCE)
  target_link_libraries(fulmen_gpu_ranks PRIVATE fulmen gpu_runtime Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(fulmen_gpu_ranks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                                    BUILD_RPATH_USE_ORIGIN ON)
  add_test(NAME gpu_ranks COMMAND fulmen_gpu_ranks)
  set_tests_properties(gpu_ranks PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL ON)
endif()

if(MPI_C_FOUND)
  add_mpi_program(fulmen_mpi_tests mpi/test_processes.c)
  target_link_libraries(fulmen_mpi_tests PRIVATE test_support)
  add_mpi_test(mpi 4 fulmen_mpi_tests --in-process)

  # Its baseline is compiled for this machine, so it is built only on request.
  add_mpi_program(exchange_mpi EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/exchange_mpi.c)
  target_compile_options(exchange_mpi PRIVATE -march=native)
endif()

# A program built without the sanitizers cannot load a library built with them.
if(NOT FULMEN_SANITIZE)
  add_test(NAME install
           COMMAND ${CMAKE_COMMAND} -E env CMAKE=${CMAKE_COMMAND} CC=${CMAKE_C_COMPILER}
                   sh ${CMAKE_CURRENT_SOURCE_DIR}/install/check.sh ${PROJECT_BINARY_DIR}
                   ${CMAKE_INSTALL_LIBDIR})
endif()
