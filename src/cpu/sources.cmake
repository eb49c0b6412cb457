target_sources(atrous PRIVATE src/cpu/kernels.cpp src/cpu/fma_peak.cpp)
