# The peer for GGUF files. It has an environment of its own, since its MKL conflicts with torch's.
channels: [conda-forge]
dependencies:
  - llama.cpp ==9222 cpu_*
