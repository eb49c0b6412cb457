#include "kernels.hpp"

#include <algorithm>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "norm_math.hpp"
#include "plan/workspace.hpp"

namespace atrous::cpu {
namespace {

using std::int64_t;

float at(const Problem& p, Signal s, int64_t n, int64_t c, int64_t t) {
  return read({s.data, p.type}, n * s.batch_stride + c * s.channel_stride + t);
}
void put(const Problem& p, MutableSignal s, int64_t n, int64_t c, int64_t t, double value) {
  write({s.data, p.type}, n * s.batch_stride + c * s.channel_stride + t, value);
}
float activate(Activation f, float v) { return v < 0 ? (f.slope == 0 ? 0 : v * f.slope) : v; }
float mask(Activation f, float v, float g) {
  if (f.slope == 0) return v <= 0 ? 0 : g;
  return v > 0 ? g : g * f.slope;
}
float normed(const Problem& p, Signal x, const ChannelNorm* norm, int64_t n, int64_t c, int64_t t) {
  const float v = at(p, x, n, c, t);
  return norm == nullptr ? v : (v - norm[c].mean) * norm[c].scale + norm[c].shift;
}
std::vector<float> padded_row(const Problem& p, Signal x, const ChannelNorm* norm, int64_t n,
                              int64_t c) {
  std::vector<float> row(p.length + p.pad_left + p.pad_right);
  for (int64_t t = 0; t < p.length; ++t)
    row[p.pad_left + t] = activate(p.pre, normed(p, x, norm, n, c, t));
  return row;
}

class CpuKernels final : public Kernels {
 public:
  std::size_t forward_workspace_bytes(const Problem& p, const Context&) const override {
    WorkspaceCarver carver;
    carver.take<ChannelNorm>(p.in_channels);
    carver.take<double>(2 * p.in_channels);
    return carver.used();
  }

  void forward(const Problem& p, const ForwardArgs& a, const Context& context) const override {
    WorkspaceCarver carver(context.workspace);
    auto* norm = carver.take<ChannelNorm>(p.in_channels);
    auto* moments = carver.take<double>(2 * p.in_channels);
    if (a.saved_norm != nullptr) norm = a.saved_norm;
    if (p.norm == Norm::none) norm = nullptr;
    if (p.norm == Norm::batch) {
      batch_moments(p, a.x, moments, context);
      if (a.batches_tracked != nullptr) ++*a.batches_tracked;
      for (int64_t c = 0; c < p.in_channels; ++c) {
        const double mean = moments[c];
        const double variance = p.batch == 0 ? 1 : moments[p.in_channels + c];
        norm[c] =
            make_channel_norm(mean, variance, p.eps, read_or(a.gamma, c, 1), read_or(a.beta, c, 0));
        if (p.batch == 0 || a.running_mean.data == nullptr) continue;
        const double momentum =
            a.momentum ? *a.momentum : 1.0 / static_cast<double>(*a.batches_tracked);
        write(a.running_mean, c, running_average(read(a.running_mean, c), mean, momentum));
        write(a.running_var, c,
              running_average(read(a.running_var, c), unbiased(variance, p.batch * p.length),
                              momentum));
      }
    } else if (p.norm == Norm::running && a.running_mean.data != nullptr) {
      for (int64_t c = 0; c < p.in_channels; ++c) {
        norm[c] = make_channel_norm(read(a.running_mean, c), read(a.running_var, c), p.eps,
                                    read_or(a.gamma, c, 1), read_or(a.beta, c, 0));
      }
    }
    const int64_t length = p.output_length();
    run_tasks(context, p.batch, [&](int64_t n) {
      std::vector<double> sums(p.out_channels * length);
      for (int64_t c = 0; c < p.in_channels; ++c) {
        const auto row = padded_row(p, a.x, norm, n, c);
        for (int64_t o = 0; o < p.out_channels; ++o) {
          for (int64_t k = 0; k < p.kernel_size; ++k) {
            const float w = read(a.weight, (o * p.in_channels + c) * p.kernel_size + k);
            for (int64_t t = 0; t < length; ++t)
              sums[o * length + t] += w * row[t + k * p.dilation];
          }
        }
      }
      for (int64_t o = 0; o < p.out_channels; ++o) {
        for (int64_t t = 0; t < length; ++t) {
          float v =
              activate(p.mid, static_cast<float>(sums[o * length + t] + read_or(a.bias, o, 0)));
          if (a.residual.data != nullptr) v += at(p, a.residual, n, o, t);
          put(p, a.y, n, o, t, activate(p.post, v));
        }
      }
    });
  }

  std::size_t conv_gradients_workspace_bytes(const Problem&, const ConvGradientArgs&,
                                             const Context&) const override {
    return 0;
  }

  void conv_gradients(const Problem& p, const ConvGradientArgs& a,
                      const Context& context) const override {
    const int64_t length = p.output_length();
    std::vector<float> dy(p.batch * p.out_channels * length);
    for (int64_t o = 0; o < p.out_channels; ++o) {
      double sum = 0;
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < length; ++t)
          sum += dy[(n * p.out_channels + o) * length + t] = at(p, a.dy, n, o, t);
      }
      write(a.dbias, o, sum);
    }
    run_tasks(context, p.in_channels, [&](int64_t c) {
      const ChannelNorm norm = a.saved_norm != nullptr ? a.saved_norm[c] : ChannelNorm{0, 1, 0, 1};
      std::vector<double> dweight(p.out_channels * p.kernel_size);
      std::vector<float> masked(p.batch * p.length);
      const auto standard = [&](int64_t n, int64_t t) {
        return (double{at(p, a.x, n, c, t)} - norm.mean) * norm.inv_std;
      };
      double dbeta = 0;
      double dgamma = 0;
      for (int64_t n = 0; n < p.batch; ++n) {
        const auto row = padded_row(p, a.x, a.saved_norm, n, c);
        std::vector<double> drow(row.size());
        for (int64_t o = 0; o < p.out_channels; ++o) {
          const float* g = &dy[(n * p.out_channels + o) * length];
          for (int64_t k = 0; k < p.kernel_size; ++k) {
            const float w = read(a.weight, (o * p.in_channels + c) * p.kernel_size + k);
            double sum = 0;
            for (int64_t t = 0; t < length; ++t) drow[t + k * p.dilation] += w * g[t];
            for (int64_t t = 0; t < length; ++t) sum += row[t + k * p.dilation] * g[t];
            dweight[o * p.kernel_size + k] += sum;
          }
        }
        for (int64_t t = 0; t < p.length; ++t) {
          const float g = mask(p.pre, normed(p, a.x, a.saved_norm, n, c, t),
                               static_cast<float>(drow[p.pad_left + t]));
          masked[n * p.length + t] = g;
          dbeta += g;
          dgamma += g * standard(n, t);
        }
      }
      write(a.dbeta, c, dbeta);
      write(a.dgamma, c, dgamma);
      for (int64_t o = 0; o < p.out_channels; ++o) {
        for (int64_t k = 0; k < p.kernel_size; ++k)
          write(a.dweight, (o * p.in_channels + c) * p.kernel_size + k,
                dweight[o * p.kernel_size + k]);
      }
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < p.length; ++t) {
          double g = masked[n * p.length + t];
          if (p.norm == Norm::batch)
            g -= (dbeta + standard(n, t) * dgamma) / static_cast<double>(p.batch * p.length);
          put(p, a.dx, n, c, t,
              g * norm.scale + (a.dx_addend.data != nullptr ? at(p, a.dx_addend, n, c, t) : 0));
        }
      }
    });
  }

  void activation_gradient(const Problem& p, Activation f, Signal output, Signal gradient,
                           MutableSignal result, const Context& context) const override {
    run_tasks(context, p.out_channels, [&](int64_t c) {
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < p.output_length(); ++t)
          put(p, result, n, c, t, mask(f, at(p, output, n, c, t), at(p, gradient, n, c, t)));
      }
    });
  }

  void batch_moments(const Problem& p, Signal x, double* moments,
                     const Context& context) const override {
    const auto count = static_cast<double>(std::max<int64_t>(1, p.batch * p.length));
    run_tasks(context, p.in_channels, [&](int64_t c) {
      double sum = 0;
      double squares = 0;
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < p.length; ++t) sum += at(p, x, n, c, t);
      }
      const double mean = sum / count;
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < p.length; ++t)
          squares += (at(p, x, n, c, t) - mean) * (at(p, x, n, c, t) - mean);
      }
      moments[c] = mean;
      moments[p.in_channels + c] = squares / count;
    });
  }

  void add_statistics_gradient(const Problem& p, const StatisticsGradientArgs& a,
                               const Context& context) const override {
    run_tasks(context, p.in_channels, [&](int64_t c) {
      const ChannelNorm norm = a.saved_norm[c];
      for (int64_t n = 0; n < p.batch; ++n) {
        for (int64_t t = 0; t < p.length; ++t) {
          const double standard = (double{at(p, a.x, n, c, t)} - norm.mean) * norm.inv_std;
          put(p, a.dx, n, c, t,
              at(p, a.dx, n, c, t) - norm.scale * (a.mean_gradients[c] +
                                                   standard * a.mean_gradients[p.in_channels + c]));
        }
      }
    });
  }
};

}  // namespace

const Kernels* find_kernels(Backend backend) {
  static const CpuKernels kernels;
  return backend == Backend::cpu_portable ? &kernels : nullptr;
}

}  // namespace atrous::cpu
