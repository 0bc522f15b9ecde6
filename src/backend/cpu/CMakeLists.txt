find_package(hwy CONFIG REQUIRED)
isobit_layer(cpu PUBLIC isobit_ops PRIVATE hwy::hwy Threads::Threads)
# Each instruction set is one more compilation of every kernel. SSE2 is the fallback on x86-64.
target_compile_definitions(isobit_cpu PRIVATE
  "HWY_DISABLED_TARGETS=~(HWY_AVX3_ZEN4|HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES)")
