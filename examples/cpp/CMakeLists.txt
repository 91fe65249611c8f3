cmake_minimum_required(VERSION 3.24)
project(classify LANGUAGES CXX)

find_package(porosx REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE porosx::runtime)
