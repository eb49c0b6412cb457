#pragma once

#include "training/jobs.hpp"

// What the row jobs need from an instruction set. As in microkernels.hpp, nothing here has a member
// function or a constructor.
namespace atrous::cpu {

template <class Job>
struct RowKernel {
  void (*run)(const Job& job, training::Place place);
};

template <class Jobs>
struct KernelsOf;
template <class... Jobs>
struct KernelsOf<std::variant<Jobs...>> : RowKernel<Jobs>... {};

using RowKernels = KernelsOf<training::RowJob>;

extern const RowKernels portable_row_kernels;
extern const RowKernels avx2_row_kernels;
extern const RowKernels avx512_row_kernels;

}  // namespace atrous::cpu
