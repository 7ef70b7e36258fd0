add_executable(main_job main_job.c check.c machine.c)
target_link_libraries(main_job PRIVATE fulmen::fulmen m)
if(FULMEN_WITH_CUDA)
  target_compile_definitions(main_job PRIVATE FM_WITH_CUDA)
  target_link_libraries(main_job PRIVATE CUDA::cudart_static)
endif()
set_target_properties(main_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                          BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME main_job COMMAND main_job)
