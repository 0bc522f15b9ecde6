# Writes the page's files as initializers for page.cpp, again whenever one changes.
set(type.html text/html)
set(type.css text/css)
set(type.js text/javascript)
set(type.svg image/svg+xml)

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.html *.css *.js *.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
foreach(file ${files})
  file(READ ${file} body)
  cmake_path(GET file EXTENSION extension)
  string(REPLACE "/page/index.html" "/" path "/page/${file}")
  string(APPEND entries "{\"${path}\", \"${type${extension}}; charset=utf-8\", R\"page(${body})page\"},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@entries@" @ONLY)
set_source_files_properties(page.cpp TARGET_DIRECTORY isobit_server PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
