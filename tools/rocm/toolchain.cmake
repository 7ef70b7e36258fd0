# HIP from Debian's Clang 22 and HIP 5.2, with the device libraries of $HIP_DEVICE_LIB_PATH. It
# compiles and links for every target, but its runtime is too old to run them.
set(CMAKE_HIP_COMPILER clang++-22)
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_HIP_FLAGS_INIT "--rocm-path=/usr --rocm-device-lib-path=$ENV{HIP_DEVICE_LIB_PATH} \
-include ${CMAKE_CURRENT_LIST_DIR}/hip-5.2.h")
