# The library, its headers, the CMake package and the pkg-config file.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fulmen)

install(TARGETS fulmen EXPORT fulmen)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT fulmen NAMESPACE fulmen:: FILE fulmenConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(fulmenConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake DESTINATION ${package_dir})

# Paths relative to the .pc file stay right under `cmake --install --prefix`.
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fulmen.pc.in fulmen.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fulmen.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
