# A user's project, which check.sh builds against an installed Fulmen.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C)

find_package(fulmen 0.1 REQUIRED)
add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE fulmen::fulmen)
