# Languages and the flags that all of the project's code is built with.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FULMEN_WERROR})

# Without contraction, the arithmetic is what the source says on every compiler.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-ffp-contract=off>")
if(FULMEN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${sanitizers};-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()

find_package(OpenMP REQUIRED COMPONENTS C)

set(FULMEN_WITH_CUDA ${FULMEN_CUDA})
if(FULMEN_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(FULMEN_WITH_CUDA OFF)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12.5)
    set(FULMEN_WITH_CUDA ${CUDAToolkit_FOUND})
  endif()
endif()

if(FULMEN_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${FULMEN_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # The static runtime opens the driver on first use, so the library loads without one.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
endif()
message(STATUS "Fulmen CUDA kernels: ${FULMEN_WITH_CUDA}")
