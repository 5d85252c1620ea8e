// The CUDA kernels and their launchers, unchanged, against double precision. Every array is an allocation of
// its exact size, so that AddressSanitizer sees any step outside it. Usage: PROGRAM adam|nearest_code
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

#include "emulation.h"
// The kernels come after the emulation, whose names they use.
#include "cuda/adam.cuh"
#include "cuda/nearest_code.cuh"

using namespace maskedrl;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

#define EXPECT(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)))

std::mt19937 generator;

Floats normal(Index count, float centre = 0, float spread = 1) {
  Floats values(count);
  for (float& value : values) value = centre + spread * std::normal_distribution<float>()(generator);
  return values;
}

bool close(double value, double exact) { return std::abs(value - exact) <= 2e-6 * (1 + std::abs(exact)); }

// A parameter that owns every `gap`th weight, beside its twin in double. The other weights' gradients are
// NaN.
struct Parameter {
  Index gap, step;
  Floats start, weights, grads, mean, square, peak, ema, importance, anchor;
  std::vector<Index> index;
  Doubles exact, exact_grad, exact_mean, exact_square, exact_peak, exact_ema;

  Parameter(Index count, Index gap, Index step, bool amsgrad, bool averaged, bool penalised)
      : gap(gap),
        step(step),
        start(normal(count * gap)),
        weights(start),
        grads(count * gap, NAN),
        mean(count),
        square(count),
        peak(amsgrad * count),
        ema(averaged * count),
        importance(normal(penalised * count * gap, 1e-2f, 1e-3f)),
        anchor(normal(penalised * count * gap)),
        index(count),
        exact(count),
        exact_grad(count),
        exact_mean(count),
        exact_square(count),
        exact_peak(count),
        exact_ema(count) {
    for (Index i = 0; i < count; ++i) exact[i] = weights[index[i] = i * gap];
  }

  // Draws gradients and returns the sum of their squares.
  double draw(float spread) {
    const Floats drawn = normal(index.size(), 0, spread);
    double total = 0;
    for (std::size_t i = 0; i < index.size(); ++i) {
      exact_grad[i] = grads[index[i]] = drawn[i];
      if (!anchor.empty()) exact_grad[i] += importance[index[i]] * (exact[i] - anchor[index[i]]);
      total += exact_grad[i] * exact_grad[i];
    }
    return total;
  }

  adam::Slot slot() {
    return {weights.data(),
            grads.data(),
            gap > 1 ? index.data() : nullptr,
            &step,
            mean.data(),
            square.data(),
            peak.data(),
            ema.data(),
            Index(index.size()),
            importance.data(),
            anchor.data()};
  }

  void check_step(const adam::Settings& s, double lr, double grad_scale, Index t) {
    EXPECT(step == t);
    const Index samples = t / s.ema_every;
    for (std::size_t i = 0; i < index.size(); ++i) {
      const double g = exact_grad[i] * grad_scale;
      const double m = exact_mean[i] = s.beta1 * exact_mean[i] + (1 - s.beta1) * g;
      double v = exact_square[i] = s.beta2 * exact_square[i] + (1 - s.beta2) * g * g;
      EXPECT(close(mean[i], m) && close(square[i], v));
      if (!peak.empty()) v = exact_peak[i] = std::max(exact_peak[i], v);
      exact[i] -= lr * (s.weight_decay * exact[i] +
                        m / (1 - std::pow(s.beta1, t)) / (std::sqrt(v / (1 - std::pow(s.beta2, t))) + s.eps));
      EXPECT(close(weights[index[i]], exact[i]));
      if (samples == 0) exact_ema[i] = exact[i];
      if (t % s.ema_every == 0)
        exact_ema[i] += (exact[i] - exact_ema[i]) * (1 - s.ema_decay) / (1 - std::pow(s.ema_decay, samples));
      EXPECT(ema.empty() || close(ema[i], exact_ema[i]));
    }
    for (std::size_t i = 0; i < weights.size(); ++i) EXPECT(i % gap == 0 || weights[i] == start[i]);
  }
};

void check_adam(const std::vector<Index>& counts, int steps, bool clip) {
  std::vector<Parameter> parameters;
  for (Index p = 0; p < Index(counts.size()); ++p)
    parameters.emplace_back(counts[p], p % 3 == 1 ? 3 : 1, p % 7, p % 2, p % 5 != 4, p % 4 < 2);
  const float lr = 0.125;
  float norm = NAN;
  const adam::Settings s{clip ? 0 : lr,         0.9, 0.5, 1e-2, 0.1, 0.8, 3, 2, clip, clip ? &lr : nullptr,
                         clip ? &norm : nullptr};
  for (int step = 1; step <= steps; ++step) {
    std::vector<adam::Slot> slots;
    double squares = 0;
    for (Parameter& parameter : parameters) {
      squares += parameter.draw(step == 2 ? 1e-3 : 1);  // the second step is too small to clip
      slots.push_back(parameter.slot());
    }
    Floats sums(cuda::grad_norm_scratch(slots), NAN);
    std::vector<adam::Factors> factors(slots.size());
    if (clip) cuda::grad_norm(slots, &norm, sums.data(), {});
    EXPECT(!clip || close(norm, std::sqrt(squares)));
    cuda::adam_step(slots, s, factors.data(), {});
    const double grad_scale = clip ? -std::min(1.0, s.max_grad_norm / (std::sqrt(squares) + 1e-6)) : 1;
    for (std::size_t p = 0; p < parameters.size(); ++p)
      parameters[p].check_step(s, lr, grad_scale, p % 7 + step);
  }
}

void check_adam() {
  check_adam({0, 2049, 1, 4096, 255, 0, 0, 257, 0}, 3, true);
  check_adam({0}, 1, true);
  check_adam({300, 5}, 1, false);
  std::vector<Index> many(500);  // more than either table holds; some tables have nothing to do
  for (int p : {0, 41, 42, 43, 479, 480, 499}) many[p] = 1 + p;
  check_adam(many, 1, true);
}

// The second half of each codebook repeats the first, so every search meets a tie.
void check_nearest_code(Index G, Index N, Index K, Index D, float centre, float spread) {
  Floats x = normal(G * N * D, centre, spread), codes = normal(G * K * D, centre, spread);
  const Index distinct = (K + 1) / 2;
  for (Index i = 0; i < G * K * D; ++i)
    if (i / D % K >= distinct) codes[i] = codes[i - distinct * D];
  if (N > 1) x[D] = codes[0] = NAN;
  std::vector<Index> index(G * N, -2);
  const nearest::Problem problem{x.data(), codes.data(), index.data(), G, N, K, D};
  std::vector<nearest::Match> scratch(cuda::nearest_code_scratch(problem));
  cuda::nearest_code(problem, scratch.data(), {});
  for (Index row = 0; row < G * N; ++row) {
    Doubles distances(K);
    double least = INFINITY;
    for (Index k = 0; k < K; ++k) {
      for (Index d = 0; d < D; ++d)
        distances[k] += std::pow(double(x[row * D + d]) - codes[(row / N * K + k) * D + d], 2);
      least = std::fmin(least, distances[k]);
    }
    const Index chosen = index[row];
    EXPECT(least == INFINITY ? chosen == -1
                             : chosen >= 0 && chosen < K && distances[chosen] <= least * (1 + 2e-6));
    for (Index k = 0; k < chosen; ++k) EXPECT(distances[k] != distances[chosen]);
  }
}

void check_nearest_code() {
  check_nearest_code(2, 131, 130, 2, 100, 0.01f);
  check_nearest_code(1, 65, 67, 35, 0, 1);
  check_nearest_code(1, 3, 4200, 1, 0, 1);  // a block takes more than one tile of codes
  check_nearest_code(3, 1, 1, 16, 0, 1);
  check_nearest_code(1, 0, 5, 2, 0, 1);
  for (float spread : {1e-30f, 1e25f}) check_nearest_code(1, 5, 9, 3, 0, spread);
}

int main(int, char** arguments) {
  const std::string kernel = arguments[1];
  kernel == "adam" ? check_adam() : check_nearest_code();
  std::printf("%s matches\n", kernel.c_str());
}
