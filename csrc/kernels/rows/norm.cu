// The backward pass finds a row's statistics again, which costs no traffic and spares saving them.
#include "kernels/reduce/splitk.h"
#include "kernels/rows/norm.h"
#include "kernels/rows/team.cuh"

namespace torch_ext::rows {
namespace {

template <class Job>
struct Params {
  Job job;
  Teams teams;
};

template <class Compute>
TX_DEVICE Compute add_products(Compute sum, const Fragment<Compute, kChunk>& x,
                               const Fragment<Compute, kChunk>& y) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum = fma(x[i], y[i], sum);
  return sum;
}

template <class Compute>
TX_DEVICE Compute add_values(Compute sum, const Fragment<Compute, kChunk>& x) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += x[i];
  return sum;
}

template <Access kAccess>
TX_DEVICE auto factors_of(const Norm& job, const Team<kAccess>& team) {
  return team.read_shared(job.weight, job.weight ? job.offset : 1);
}

// Or 0, for a norm that does not centre.
template <bool kPlain, Access kAccess, class Row>
TX_DEVICE auto mean_of(const Norm& job, Team<kAccess>& team, const Row& x) {
  Fragment<typename Team<kAccess>::Compute, 1> mean{};
  if (!kPlain && job.centers) {
    team.for_each_chunk([&](const Place& at) { mean[0] = add_values(mean[0], x(at)); });
    // A true division, so that a constant row gives zeros.
    mean[0] = team.totals(mean)[0] / static_cast<typename Team<kAccess>::Compute>(job.cols);
  }
  return mean[0];
}

// A function from a place to the values less their mean, and to 0 past the row's end.
template <class Row, class Compute>
TX_DEVICE auto centred(const Row& x, Compute mean) {
  return [&x, mean](const Place& at) {
    const auto values = x(at);
    return make_fragment<kChunk>([&](int i) { return i < at.count ? values[i] - mean : 0; });
  };
}

template <class Compute>
TX_DEVICE Compute row_factor(const Norm& job, Compute mean_square) {
  return rsqrt(mean_square + static_cast<Compute>(job.eps));
}

// As many as the registers allow.
constexpr int forward_threads_per_sm(bool is_plain) { return is_plain ? 2 * kMaxTeam : kMaxTeam; }

// A plain norm neither centres nor has a bias, which spares 16-bit rows a third of the
// instructions.
template <Access kAccess, bool kPlain>
__global__ void __launch_bounds__(kMaxTeam, forward_threads_per_sm(kPlain) / kMaxTeam)
    norm_forward_kernel(const __grid_constant__ Params<NormForward> params) {
  const NormForward& job = params.job;
  Team<kAccess> team(params.teams);
  wait_for_previous_kernel();
  const auto factors = factors_of(job, team);
  const auto biases = team.read_shared(job.bias, 0);
  team.for_each_row([&] {
    const auto input = team.read(job.input);
    const auto residual = team.read(job.residual);
    const MatrixView& kind = job.residual ? job.sum : job.input;
    const auto sums = team.keep([&](const Place& at) {
      return Chunk<kAccess>::rounded(kind, job.residual ? add(input(at), residual(at)) : input(at));
    });
    const auto x = [&](const Place& at) { return sums(at).values(kind); };
    const auto mean = mean_of<kPlain>(job, team, x);
    const auto from_mean = centred(x, mean);
    Fragment<typename Team<kAccess>::Compute, 1> squares{};
    team.for_each_chunk([&](const Place& at) {
      team.write(job.sum, at, x(at));
      const auto values = from_mean(at);
      squares[0] = add_products(squares[0], values, values);
    });
    const auto scale = row_factor(job, team.means(squares)[0]);
    if (job.statistics != nullptr) {
      if (team.leads_row()) job.statistics[team.row()] = make_float2(mean, scale);
      return;
    }
    team.for_each_chunk([&](const Place& at) {
      const auto values = from_mean(at);
      const auto factor = factors(at);
      const auto bias = kPlain ? decltype(factor){} : biases(at);
      team.write(job.result, at, make_fragment<kChunk>([&](int i) {
                   return fma(multiply(values[i], scale), factor[i], bias[i]);
                 }));
    });
  });
}

// Sums over rows, which end as rows of `partials`: one for each block whose teams hold their rows,
// and else one for each team that has a row.
template <Access kAccess>
class ColumnSums {
  using Compute = typename Team<kAccess>::Compute;
  using Values = typename Team<kAccess>::Values;

 public:
  TX_DEVICE ColumnSums(const MatrixView& partials, const Team<kAccess>& team)
      : partials_(partials), team_(team) {}

  TX_DEVICE void add_chunk(const Place& at, const Values& x) {
    if constexpr (Team<kAccess>::kHolds) {
      held_[at.index] = add(held_[at.index], x);
    } else if (partials_) {
      Compute* own = row(team_.number()) + at.col;
      const bool is_first = team_.row() == team_.number();
      store(own, 1, at.count, is_first ? x : add(load<kChunk>(own, 1, at.count), x));
    }
  }

  // By all threads.
  TX_DEVICE void finish(const Teams& teams) const {
    if constexpr (Team<kAccess>::kHolds) {
      constexpr int kSize = kVectorSize<float>;
      __shared__ alignas(kVectorBytes) float of_team[kMaxHeldCols];
      if (!partials_) return;
      const int cols = static_cast<int>(teams.cols);
      __syncthreads();
      team_.for_each_chunk([&](const Place& at) {
        store_vector(of_team + team_.in_block() * cols + at.col, held_[at.index]);
      });
      __syncthreads();
#pragma unroll 1
      for (int col = threadIdx.x * kSize; col < cols; col += blockDim.x * kSize) {
        auto sum = load_vector<kSize>(of_team + col);
#pragma unroll 4
        for (int other = 1; other < teams.per_block; ++other) {
          sum = add(sum, load_vector<kSize>(of_team + other * cols + col));
        }
        store_vector(row(blockIdx.x) + col, sum);
      }
    }
  }

 private:
  TX_DEVICE Compute* row(int index) const {
    return static_cast<Compute*>(partials_.data) + index * partials_.stride.row;
  }

  const MatrixView& partials_;
  const Team<kAccess>& team_;
  Fragment<Values, kHeldChunks> held_{};
};

// With n the normalised row and g the gradient times the factors, the input's gradient is
// scale * (g - n * mean(g * n)), and less mean(g) in there if the row was centred.
template <Access kAccess, bool kPlain>
__global__ void __launch_bounds__(kMaxTeam, 1)
    norm_backward_kernel(const __grid_constant__ Params<NormBackward> params) {
  using Compute = typename Team<kAccess>::Compute;
  const NormBackward& job = params.job;
  Team<kAccess> team(params.teams);
  wait_for_previous_kernel();
  const auto factors = factors_of(job, team);
  ColumnSums<kAccess> of_weight(job.weight_grad, team);
  ColumnSums<kAccess> of_bias(job.bias_grad, team);
  team.for_each_row([&] {
    const auto x = team.read(job.input);
    const auto grads = team.read(job.grad);
    const auto sum_grads = team.read(job.sum_grad);
    const auto weighted = [&](const Place& at) {
      const auto grad = grads(at);
      const auto factor = factors(at);
      return make_fragment<kChunk>([&](int i) { return multiply(grad[i], factor[i]); });
    };
    const auto from_mean = centred(x, mean_of<kPlain>(job, team, x));
    Fragment<Compute, kPlain ? 2 : 3> sums{};
    team.for_each_chunk([&](const Place& at) {
      const auto values = from_mean(at);
      const auto g = weighted(at);
      sums[0] = add_products(sums[0], values, values);
      sums[1] = add_products(sums[1], g, values);
      if constexpr (!kPlain) sums[2] = add_values(sums[2], g);
    });
    const auto means = team.means(sums);
    const Compute scale = row_factor(job, means[0]);
    const Compute along_row = multiply(means[1], scale);
    const Compute level = !kPlain && job.centers ? means[kPlain ? 0 : 2] : 0;
    team.for_each_chunk([&](const Place& at) {
      const auto values = from_mean(at);
      const auto n = make_fragment<kChunk>([&](int i) { return multiply(values[i], scale); });
      const auto grad = grads(at);
      of_weight.add_chunk(at,
                          make_fragment<kChunk>([&](int i) { return multiply(grad[i], n[i]); }));
      if (!kPlain) of_bias.add_chunk(at, grad);
      const auto g = weighted(at);
      const auto of_sum = sum_grads(at);
      const auto of_input = make_fragment<kChunk>(
          [&](int i) { return fma(scale, fma(-n[i], along_row, g[i] - level), of_sum[i]); });
      team.write(job.input_grad, at, of_input);
      team.write(job.residual_grad, at, of_input);
    });
  });
  of_weight.finish(params.teams);
  if (!kPlain) of_bias.finish(params.teams);
}

bool may_hold(const Norm& job) { return job.cols % kChunk == 0 && job.cols <= kMaxHeldCols; }

// Calls visit(access, whether the kernel is plain), as constants.
template <class Visit>
void visit_kernel(Access access, bool is_plain, Visit visit) {
  visit_access(access, [&]<Access kAccess>(std::integral_constant<Access, kAccess> constant) {
    if constexpr (is_narrow(kAccess)) {
      if (is_plain) return visit(constant, std::true_type{});
    }
    visit(constant, std::false_type{});
  });
}

}  // namespace

void norm_forward(const NormForward& job, const Context& context) {
  const Access access = access_for(std::array{job.input, job.residual, job.result}, may_hold(job));
  visit_kernel(access, !job.centers && !job.bias, [&](auto constant, auto plain) {
    const Teams teams(job.rows, job.cols, forward_threads_per_sm(plain), context);
    launch(norm_forward_kernel<constant(), plain()>, {teams.blocks, teams.threads()}, {job, teams},
           context);
  });
}

void norm_backward(const NormBackward& job, Context& context) {
  const Access access =
      access_for(std::array{job.input, job.grad, job.sum_grad, job.input_grad, job.residual_grad},
                 may_hold(job));
  Params<NormBackward> params{job, {job.rows, job.cols, kMaxTeam, context}};
  const Teams& teams = params.teams;
  const int64_t count =
      is_whole(access) ? teams.blocks : std::min<int64_t>(teams.count(), job.rows);
  const std::array sums{&NormBackward::weight_grad, &NormBackward::bias_grad};
  for (const auto member : sums) {
    if (!(job.*member)) continue;
    const DType dtype = access == Access::AnyInDouble ? DType::Double : DType::Float;
    params.job.*member = allocate_matrix({1, 1, count, job.cols}, dtype, kVectorBytes, context);
  }
  visit_kernel(access, !job.centers && !job.bias_grad, [&](auto constant, auto plain) {
    launch(norm_backward_kernel<constant(), plain()>, {teams.blocks, teams.threads()}, params,
           context);
  });
  for (const auto member : sums) {
    if (const MatrixView& partials = params.job.*member) {
      reduce::splitk_reduce({1, 1, 1, job.cols}, {partials, count, partials.stride.row},
                            {.out = job.*member}, context);
    }
  }
}

}  // namespace torch_ext::rows
