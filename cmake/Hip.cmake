# The HIP compiler and runtime. CMake finds ROCm by hipconfig, and the machine's GPUs by itself.
if(FULMEN_CUDA AND NOT FULMEN_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "A build has one kind of GPU: expected FULMEN_HIP or FULMEN_CUDA, got both")
endif()
set(CMAKE_HIP_STANDARD 17)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
enable_language(HIP)

find_library(FULMEN_HIP_LIBRARY amdhip64 HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib REQUIRED)
find_path(FULMEN_HIP_HEADERS hip/hip_runtime_api.h HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/include
          REQUIRED)
add_library(gpu_runtime INTERFACE)
target_include_directories(gpu_runtime INTERFACE ${PROJECT_SOURCE_DIR}/src/gpu/amd/include)
target_include_directories(gpu_runtime SYSTEM INTERFACE ${FULMEN_HIP_HEADERS})
target_compile_definitions(gpu_runtime INTERFACE __HIP_PLATFORM_AMD__)
target_link_libraries(gpu_runtime INTERFACE ${FULMEN_HIP_LIBRARY})
message(STATUS "Fulmen HIP kernels: ${CMAKE_HIP_ARCHITECTURES}")
