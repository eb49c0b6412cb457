# An inline function compiled with AVX flags could replace the baseline copy at link time, and crash
# an older CPU. So each function that those objects export must be in that set's own namespace.
foreach(name avx2 avx512 bf16)
  set(object ${OBJECTS})
  list(FILTER object INCLUDE REGEX "/${name}\\.cpp\\.o$")
  execute_process(COMMAND ${NM} --defined-only --extern-only ${object} OUTPUT_VARIABLE symbols
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] [^\n]+" shared "${symbols}")
  list(FILTER shared EXCLUDE REGEX "6atrous3cpu[0-9]${name}|__clang_call_terminate")
  if(shared)
    message(FATAL_ERROR "${name}.cpp defines functions that other files may share: ${shared}")
  endif()
endforeach()
