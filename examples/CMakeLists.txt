add_library(example_support OBJECT check.c machine.c)
target_link_libraries(example_support PUBLIC fulmen::fulmen m)
if(TARGET gpu_runtime)
  target_compile_definitions(example_support PRIVATE WITH_GPU)
  target_link_libraries(example_support PUBLIC gpu_runtime)
endif()

foreach(example main_job decode_loop)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE example_support)
  set_target_properties(${example} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                              BUILD_RPATH_USE_ORIGIN ON)
  add_test(NAME ${example} COMMAND ${example})
  set_tests_properties(${example} PROPERTIES RUN_SERIAL ON) # it prints its times
endforeach()

if(MPI_C_FOUND)
  add_mpi_program(expert_parallel expert_parallel.c)
  add_mpi_test(expert_parallel 4 expert_parallel)
endif()
