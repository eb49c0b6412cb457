#pragma once

// ATROUS_INLINE marks a function that every back end shares. It is always inlined, so that a copy
// compiled for one CPU's instructions cannot replace another's at link time.
#ifdef __CUDACC__
#define ATROUS_HOST_DEVICE __host__ __device__
#else
#define ATROUS_HOST_DEVICE
#endif
#define ATROUS_INLINE ATROUS_HOST_DEVICE __attribute__((always_inline)) inline
