# Has a target compile the portable kernels for the AMD GPUs named, with HIP or in the emulator.
# Host code plans its launches by the size of a wave, so all of them must have the same.
function(compile_for_amd target)
  set(waves "")
  set(names "")
  foreach(gpu IN LISTS ARGN)
    string(REGEX REPLACE ":.*" "" name ${gpu})
    list(APPEND names ${name})
    if(name MATCHES "^gfx(90a|942|950)$")
      list(APPEND waves 64)
    elseif(name MATCHES "^gfx(11.|120).$")
      list(APPEND waves 32)
    else()
      message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES: expected gfx90a, gfx942, gfx950, gfx11xx or "
                          "gfx120x, got ${gpu}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES waves)
  list(JOIN names " " names)
  if(NOT waves MATCHES "^(32|64)$")
    message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES: expected either gfx9 or gfx11 and gfx12, whose "
                        "waves differ, got ${names}. Make a build for each.")
  endif()
  set(folder ${PROJECT_SOURCE_DIR}/src/gpu/amd)
  target_include_directories(${target} PRIVATE ${folder}/include)
  target_compile_definitions(${target} PRIVATE FM_WITH_HIP FM_HIP_WAVE=${waves}
                                               FM_HIP_TARGETS="${names}")
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing
                                           "SHELL:-include \"${folder}/language.cuh\"")
endfunction()
