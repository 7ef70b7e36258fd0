# A file's suffix says how it is built: *_cpu.c once for each instruction set, *_sm90.cu for
# Hopper, other *.cu for every GPU, and other *.c once. The emulator builds these lists again.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.c)
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS *_cpu.c)
file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS *_sm90.cu sm90/*.cu)
file(GLOB vendor_sources gpu/*/*.cu)
list(REMOVE_ITEM host_sources ${vector_sources} ${CMAKE_CURRENT_SOURCE_DIR}/core/device_none.c)
list(REMOVE_ITEM gpu_sources ${sm90_sources} ${vendor_sources})

set_property(GLOBAL PROPERTY fulmen_host_sources ${host_sources})
set_property(GLOBAL PROPERTY fulmen_gpu_sources ${gpu_sources})

include_directories(. ../include)

add_library(fulmen SHARED ${host_sources})
add_library(fulmen::fulmen ALIAS fulmen)
target_include_directories(fulmen INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fulmen PRIVATE OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
target_link_options(fulmen PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(fulmen PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${soversion}
                                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# HAS lists the features in cpu/isa.h.
function(add_instruction_set isa lanes)
  cmake_parse_arguments(PARSE_ARGV 2 set "" "" "HAS;FLAGS")
  string(TOUPPER ${isa} upper)
  add_library(fulmen_${isa} OBJECT ${vector_sources})
  target_compile_definitions(fulmen_${isa} PRIVATE FM_ISA=${isa} FM_LANES=${lanes} ${set_HAS}
                                                   FM_ISA_BACKEND=FM_BACKEND_${upper})
  target_compile_options(fulmen_${isa} PRIVATE -fno-math-errno ${set_FLAGS})
  target_link_libraries(fulmen_${isa} PRIVATE OpenMP::OpenMP_C)
  target_sources(fulmen PRIVATE $<TARGET_OBJECTS:fulmen_${isa}>)
  set_property(GLOBAL APPEND PROPERTY fulmen_vector_objects $<TARGET_OBJECTS:fulmen_${isa}>)
endfunction()

add_instruction_set(generic 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 8 FLAGS ${avx2})
  add_instruction_set(avx512 16 FLAGS ${avx512})
  add_instruction_set(avx512_bf16 16 FLAGS ${avx512} -mavx512bf16 HAS FM_BF16_WORDS=avx512)
  if(FULMEN_SANITIZE)
    add_instruction_set(amx 4 HAS FM_BF16_WORDS=generic FM_TILES FM_MODELS_TILES)
    target_compile_definitions(fulmen PRIVATE FM_MODELS_TILES)
  else()
    add_instruction_set(amx 16 FLAGS ${avx512} -mavx512bf16 HAS FM_BF16_WORDS=avx512 FM_TILES)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 4 HAS FM_NEON)
  add_instruction_set(neon_bf16 4 FLAGS -march=armv8.2-a+bf16 HAS FM_NEON FM_BF16_WORDS=neon)
endif()

if(FULMEN_WITH_CUDA)
  add_library(fulmen_sm90 OBJECT ${sm90_sources})
  # These are built a second time: see FM_USUAL_TYPES in core/index.h.
  add_library(fulmen_sm90_usual OBJECT attention/sparse/sparse_sm90.cu gemm/gemm_sm90.cu
                                       indexer/paged_sm90.cu train/head_sum_sm90.cu)
  target_compile_definitions(fulmen_sm90_usual PRIVATE FM_USUAL_TYPES)
  foreach(target fulmen_sm90 fulmen_sm90_usual)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
    target_sources(fulmen PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
  target_sources(fulmen PRIVATE ${gpu_sources} gpu/nvidia/runtime.cu)
  target_compile_definitions(fulmen PRIVATE FM_WITH_CUDA)
elseif(FULMEN_HIP)
  list(APPEND gpu_sources gpu/amd/runtime.cu)
  set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE HIP)
  add_library(fulmen_hip OBJECT ${gpu_sources})
  compile_for_amd(fulmen_hip ${CMAKE_HIP_ARCHITECTURES})
  # Loops over a number of lanes ask to be unrolled, for the callers whose number is a constant.
  target_compile_options(fulmen_hip PRIVATE -Wno-pass-failed)
  target_sources(fulmen PRIVATE $<TARGET_OBJECTS:fulmen_hip>)
  target_compile_definitions(fulmen PRIVATE FM_WITH_HIP)
  # OpenMP is that of the C compiler, so that one links.
  set_target_properties(fulmen PROPERTIES LINKER_LANGUAGE C INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(fulmen PRIVATE ${FULMEN_HIP_LIBRARY} stdc++)
else()
  target_sources(fulmen PRIVATE core/device_none.c)
endif()
