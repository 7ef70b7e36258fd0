cmake_minimum_required(VERSION 3.24)

file(STRINGS include/fulmen/core.h version_lines REGEX "^#define FM_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . version)
project(fulmen VERSION ${version} LANGUAGES C
        DESCRIPTION "Kernels for sparse-attention mixture-of-experts models")

set(FULMEN_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO (if nvcc is found)")
set(FULMEN_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Targets of the portable GPU kernels")
option(FULMEN_WERROR "Treat warnings as errors" OFF)
option(FULMEN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
add_subdirectory(src)
include(cmake/Install.cmake)
