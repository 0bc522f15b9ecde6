# Builds xgrammar's static library from the source package that pip has put in the build folder. Its own build is not
# used, since that forces -Werror on us, and link-time optimization on every program that links it.
cmake_minimum_required(VERSION 3.25)
project(xgrammar LANGUAGES CXX)

file(GLOB archive ${PROJECT_BINARY_DIR}/xgrammar-*.tar.gz)
file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR})
string(REGEX REPLACE "\\.tar\\.gz$" "" source ${archive})

function(amend file old new)
  file(READ ${source}/cpp/${file} text)
  string(FIND "${text}" "${old}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "xgrammar's ${file} no longer holds: ${old}")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  file(WRITE ${source}/cpp/${file} "${text}")
endfunction()

# A JSON string with a minLength or maxLength could hold raw control characters, which JSON forbids.
amend(json_schema_converter.cc [[{'\r', '\r'}, {'\n', '\n'}}, true)]] [[{0, 0x1f}}, true)]])

# A value in an XML call could be padded with a space or a tab, which would then be read as part of it.
amend(json_schema_converter.cc "elements.push_back(WhitespaceExpression())" [[elements.push_back(ByteString("\n"))]])

# Only the cache of rules is wanted. The cache of whole grammars counts neither keys nor failures toward its bound.
amend(grammar_compiler.cc "cache_enabled_(cache_enabled &&" "cache_enabled_(false &&")

# A short regex can take minutes, and nothing can be cancelled. So the inner loops call CountWork, which may throw. It
# is in src/text/grammar/supervision.cpp, with the functions that XGRAMMAR_LOG_CUSTOMIZE asks for.
function(count_work_before file statement)
  amend(${file} "namespace xgrammar {" "namespace xgrammar { void CountWork();")
  amend(${file} "${statement}" "CountWork(); ${statement}")
endfunction()
count_work_before(earley_parser.cc "tmp_process_state_queue_.pop()")
count_work_before(earley_parser.cc "Scan(state, ch)")
count_work_before(fsm.cc "edges_[from].push_back({min, max, to})")
count_work_before(grammar_builder.cc "grammar_->grammar_expr_indptr_.push_back(")
count_work_before(json_schema_converter.cc "std::string cache_key = ComputeCacheKey(schema)")
count_work_before(json_schema_converter.cc "chain.push_back(next_ref->uri)")

file(GLOB sources ${source}/cpp/*.cc ${source}/cpp/converter_ext/*.cc ${source}/cpp/support/*.cc)
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
target_include_directories(xgrammar PRIVATE
  ${source}/include ${source}/3rdparty/dlpack/include ${source}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE
  NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -O2 -w)

install(TARGETS xgrammar DESTINATION lib)
install(DIRECTORY ${source}/include/xgrammar ${source}/3rdparty/dlpack/include/dlpack DESTINATION include)
