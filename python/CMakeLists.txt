# The extension, and the `python` install component: it and the library, side by side.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Importing tvm_ffi would import PyTorch, so only ask where each package is.
foreach(package tvm_ffi jaxlib)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(*find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE ${package}_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endforeach()
find_path(FULMEN_XLA_DIR xla/ffi/api/c_api.h HINTS ${jaxlib_dir}/include NO_CACHE)
find_path(FULMEN_DLPACK_DIR dlpack/dlpack.h HINTS ${tvm_ffi_dir}/include NO_CACHE REQUIRED)

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
Python_add_library(fulmen_native MODULE ${native_sources})
target_compile_definitions(fulmen_native PRIVATE Py_LIMITED_API=0x030a0000)
target_include_directories(fulmen_native SYSTEM PRIVATE ${FULMEN_DLPACK_DIR})
if(FULMEN_XLA_DIR)
  target_include_directories(fulmen_native SYSTEM PRIVATE ${FULMEN_XLA_DIR})
  target_compile_definitions(fulmen_native PRIVATE FM_WITH_XLA)
endif()
target_link_libraries(fulmen_native PRIVATE fulmen)
set_target_properties(fulmen_native PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so
                                               INSTALL_RPATH $ORIGIN)

install(TARGETS fulmen_native DESTINATION fulmen COMPONENT python EXCLUDE_FROM_ALL)
# A wheel cannot hold symbolic links, so the file itself takes the soname.
install(PROGRAMS $<TARGET_FILE:fulmen> RENAME $<TARGET_SONAME_FILE_NAME:fulmen>
        DESTINATION fulmen COMPONENT python EXCLUDE_FROM_ALL)
if(FULMEN_BUNDLE_OPENMP)
  file(REAL_PATH "${OpenMP_gomp_LIBRARY}" openmp_runtime)
  install(PROGRAMS ${openmp_runtime} RENAME libgomp.so.1
          DESTINATION fulmen COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES libgomp-NOTICE.txt DESTINATION fulmen COMPONENT python EXCLUDE_FROM_ALL)
endif()
