#include "cuda/short_rows/short_row_kernels.hpp"

#include "cuda/pass/steps.cuh"
#include "plan/workspace.hpp"

namespace atrous::cuda {
namespace {

using std::int64_t;

constexpr int woven_samples = 8;
constexpr int threads = 256;

/// With fewer samples times channels, the copies' launches cost more than they save.
constexpr int64_t least_rows = 1 << 15;

/// The statistics and the weight gradient lose most on short rows.
constexpr int64_t longest_row = 48;
constexpr int64_t longest_row_of_convolution_alone = 24;

bool is_worth_weaving(const Problem& problem, int64_t longest = longest_row) {
  const int64_t length = std::max(problem.length, problem.output_length());
  const int64_t rows = problem.batch * std::max(problem.in_channels, problem.out_channels);
  return problem.batch % woven_samples == 0 && length <= longest && rows >= least_rows &&
         rows * length < int64_t{1} << 31 &&
         std::max({problem.dilation, problem.pad_left, problem.pad_right}) <= longest_row;
}

bool weaves_forward(const Problem& problem) {
  return is_worth_weaving(
      problem, problem.norm == Norm::batch ? longest_row : longest_row_of_convolution_alone);
}

Problem woven(Problem problem) {
  problem.batch /= woven_samples;
  for (int64_t* size :
       {&problem.length, &problem.dilation, &problem.pad_left, &problem.pad_right}) {
    *size *= woven_samples;
  }
  return problem;
}

struct WeaveJob {
  MutableSignal plain;
  void* woven;
  Divisor length;
  Divisor channels;
  int columns;
};

/// A thread takes one position of one channel in all eight samples.
template <class Bits, bool Unweaves>
__global__ void __launch_bounds__(threads) weave_kernel(const __grid_constant__ WeaveJob job) {
  struct alignas(16) Column {
    Bits at[woven_samples];
  };
  passes::await_and_release();
  const auto index = static_cast<int>(blockIdx.x * threads + threadIdx.x);
  if (index >= job.columns) return;
  const auto [row, position] = job.length.divide(index);
  const auto [group, channel] = job.channels.divide(row);
  Bits* const plain = row_of<Bits>(job.plain, int64_t{group} * woven_samples, channel) + position;
  Column& woven = static_cast<Column*>(job.woven)[index];
  Column column;
  if constexpr (Unweaves) {
    column = woven;
    unrolled<woven_samples>([&](int i) { plain[i * job.plain.batch_stride] = column.at[i]; });
  } else {
    unrolled<woven_samples>([&](int i) { column.at[i] = plain[i * job.plain.batch_stride]; });
    woven = column;
  }
}

/// Room in the workspace for a woven tensor.
struct Copy {
  int64_t channels;
  int64_t length;  ///< Of a plain row.
  void* data;

  [[nodiscard]] MutableSignal signal() const {
    return MutableSignal::dense(data, channels, woven_samples * length);
  }
};

class Weaver {
 public:
  /// With a context that has no workspace, it only measures.
  Weaver(const Problem& problem, Backend backend, const Context& context)
      : problem_(problem), backend_(backend), context_(context), carver_(context.workspace) {}

  Copy like_x() { return take(problem_.in_channels, problem_.length); }
  Copy like_y() { return take(problem_.out_channels, problem_.output_length()); }
  [[nodiscard]] std::size_t used() const { return carver_.used(); }

  [[nodiscard]] Context with_rest_of_workspace() const {
    Context context = context_;
    context.workspace = static_cast<std::byte*>(context.workspace) + used();
    context.workspace_bytes -= used();
    return context;
  }

  /// An absent tensor stays so.
  [[nodiscard]] Signal weave(Signal plain, const Copy& copy) const {
    if (plain.data == nullptr) return {};
    run<false>({const_cast<void*>(plain.data), plain.batch_stride, plain.channel_stride}, copy);
    return copy.signal();
  }
  void unweave(const Copy& copy, MutableSignal plain) const { run<true>(plain, copy); }

  [[nodiscard]] bool are_same(Signal a, Signal b) const {
    return a.data == b.data && a.batch_stride == b.batch_stride &&
           a.channel_stride == b.channel_stride && problem_.in_channels == problem_.out_channels &&
           problem_.length == problem_.output_length();
  }

 private:
  Copy take(int64_t channels, int64_t length) {
    return {channels, length,
            carver_.take<std::byte>(problem_.batch * channels * length * size_of(problem_.type))};
  }

  template <bool Unweaves>
  void run(MutableSignal plain, const Copy& copy) const {
    const int64_t columns = problem_.batch / woven_samples * copy.channels * copy.length;
    const WeaveJob job{plain, copy.data, Divisor(static_cast<int>(copy.length)),
                       Divisor(static_cast<int>(copy.channels)), static_cast<int>(columns)};
    const Grid grid{ceil_div(columns, threads), threads};
    if (problem_.type == DataType::f32) {
      passes::launch_pass<weave_kernel<std::uint32_t, Unweaves>>(grid, backend_, context_, job);
    } else {
      passes::launch_pass<weave_kernel<std::uint16_t, Unweaves>>(grid, backend_, context_, job);
    }
  }

  const Problem& problem_;
  Backend backend_;
  Context context_;
  WorkspaceCarver carver_;
};

struct ForwardCopies {
  explicit ForwardCopies(Weaver& weaver)
      : x(weaver.like_x()), residual(weaver.like_y()), y(weaver.like_y()) {}

  Copy x;
  Copy residual;
  Copy y;
};

struct BackwardCopies {
  explicit BackwardCopies(Weaver& weaver)
      : dy(weaver.like_y()), x(weaver.like_x()), addend(weaver.like_x()), dx(weaver.like_x()) {}

  Copy dy;
  Copy x;
  Copy addend;
  Copy dx;
};

template <class Copies>
std::size_t bytes_of(const Problem& problem) {
  Weaver weaver(problem, {}, {});
  const Copies copies(weaver);
  return weaver.used();
}

}  // namespace

const LinkedKernels* ShortRowKernels::linked(const Problem& problem) const {
  return is_worth_weaving(problem) ? nullptr : inner_.linked(problem);
}

std::size_t ShortRowKernels::forward_workspace_bytes(const Problem& problem,
                                                     const Context& context) const {
  if (!weaves_forward(problem)) return inner_.forward_workspace_bytes(problem, context);
  return bytes_of<ForwardCopies>(problem) + inner_.forward_workspace_bytes(woven(problem), context);
}

void ShortRowKernels::forward(const Problem& problem, const ForwardArgs& args,
                              const Context& context) const {
  if (!weaves_forward(problem)) return inner_.forward(problem, args, context);
  Weaver weaver(problem, backend_, context);
  const ForwardCopies copies(weaver);
  ForwardArgs own = args;
  own.x = weaver.weave(args.x, copies.x);
  own.residual =
      weaver.are_same(args.residual, args.x) ? own.x : weaver.weave(args.residual, copies.residual);
  own.y = copies.y.signal();
  inner_.forward(woven(problem), own, weaver.with_rest_of_workspace());
  weaver.unweave(copies.y, args.y);
}

std::size_t ShortRowKernels::conv_gradients_workspace_bytes(const Problem& problem,
                                                            const ConvGradientArgs& args,
                                                            const Context& context) const {
  if (!is_worth_weaving(problem))
    return inner_.conv_gradients_workspace_bytes(problem, args, context);
  return bytes_of<BackwardCopies>(problem) +
         inner_.conv_gradients_workspace_bytes(woven(problem), args, context);
}

void ShortRowKernels::conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                                     const Context& context) const {
  if (!is_worth_weaving(problem)) return inner_.conv_gradients(problem, args, context);
  Weaver weaver(problem, backend_, context);
  const BackwardCopies copies(weaver);
  const bool wants_dx = args.dx.data != nullptr;
  ConvGradientArgs own = args;
  own.dy = weaver.weave(args.dy, copies.dy);
  own.x = weaver.weave(args.x, copies.x);
  own.dx_addend = weaver.are_same(args.dx_addend, args.dy)
                      ? own.dy
                      : weaver.weave(args.dx_addend, copies.addend);
  if (wants_dx) own.dx = copies.dx.signal();
  inner_.conv_gradients(woven(problem), own, weaver.with_rest_of_workspace());
  if (wants_dx) weaver.unweave(copies.dx, args.dx);
}

}  // namespace atrous::cuda
