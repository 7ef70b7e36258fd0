# For each AMD target, the C tests and the library in one program whose HIP is the emulator.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
include_directories(include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
get_property(host_sources GLOBAL PROPERTY fulmen_host_sources)
get_property(gpu_sources GLOBAL PROPERTY fulmen_gpu_sources)
get_property(vector_objects GLOBAL PROPERTY fulmen_vector_objects)
list(APPEND gpu_sources ${PROJECT_SOURCE_DIR}/src/gpu/amd/runtime.cu)
set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE CXX)

add_library(emulated_host OBJECT ${host_sources} ../c/harness/gpu_cuda.c)
target_include_directories(emulated_host PRIVATE ${PROJECT_SOURCE_DIR}/src/gpu/amd/include)
target_compile_definitions(emulated_host PRIVATE FM_WITH_HIP)
target_link_libraries(emulated_host PRIVATE OpenMP::OpenMP_C)

# What a GPU would not forgive, or would get wrong only with waves of 64.
set(checks -fsanitize=alignment,bounds,shift-exponent -fno-sanitize-recover=all)

# These have few multiply-adds, but so many threads that they would take most of the time.
set(slow attention_in_e4m3_of_more_queries attention_of_more_queries attention_splits_among_empty_lists
         calls_may_run_concurrently calls_use_64_bit_offsets candidates_in_a_long_context
         choosing_blocks_in_several_passes dense_mla_combines exchange_keeps_ten_thousand
         moe_route_scores_every_bf16_logit select_at_short_boundaries topk_for_every_k
         topk_of_every_distribution topk_writes_every_one train_indexer_with_many_queries)
list(TRANSFORM slow PREPEND "--except;")

string(REPLACE " " ";" gpus "${FULMEN_EMULATE}")
foreach(gpu IN LISTS gpus)
  string(REGEX REPLACE "^gfx(1.).*" "GFX\\1" family ${gpu})
  add_library(kernels_${gpu} OBJECT ${gpu_sources})
  add_executable(fulmen_tests_${gpu} fibers.cpp instructions.cpp runtime.cpp ${vector_objects})
  foreach(target kernels_${gpu} fulmen_tests_${gpu})
    compile_for_amd(${target} ${gpu})
    target_compile_definitions(${target} PRIVATE __${family}__)
    target_compile_options(${target} PRIVATE -mavx2 -mfma -mf16c -Wno-unknown-pragmas)
  endforeach()
  target_compile_options(kernels_${gpu} PRIVATE -O1 ${checks})
  target_link_options(fulmen_tests_${gpu} PRIVATE ${checks})
  target_link_libraries(fulmen_tests_${gpu} PRIVATE kernels_${gpu} emulated_host test_cases
                                                    test_helpers ${CMAKE_DL_LIBS})
  set_target_properties(fulmen_tests_${gpu} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                       ${PROJECT_BINARY_DIR})
  add_test(NAME emulated_${gpu} CONFIGURATIONS emulated
           COMMAND fulmen_tests_${gpu} --gpu --most-work 2e7 ${slow})
  set_tests_properties(emulated_${gpu} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()
