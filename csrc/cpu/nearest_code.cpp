// Nearest code. Distances live in registers only, and the codebook is read where it lies.
#include "cpu/nearest_code.h"

#include <algorithm>
#include <vector>

#include "cpu/vec.h"

namespace maskedrl::cpu {
namespace {

using nearest::Match;

constexpr Index kRows = 4 * kLanes;    // rows in one task
constexpr Index kPerThread = 1 << 17;  // fewer squared differences do not repay waking a thread

// Some rows against the codes from `first` up to `last`.
struct Task {
  const float *x, *codes;
  Index rows, first, last, D;
  Match* matches;

  // Tiles that overhang repeat the last code, which cannot beat itself.
  MASKEDRL_INLINE const float* code(Index k) const { return codes + (k < last ? k : last - 1) * D; }
};

struct Best {
  Vec distance = splat(INFINITY);
  IntVec code = IntVec{} - 1;

  MASKEDRL_INLINE void offer(Vec distances, IntVec codes) {
    code = distances < distance ? codes : code;
    distance = distances < distance ? distances : distance;
  }
};

// A lane per row: Vectors * kLanes rows from `row` on meet Codes codes at a time. FixedD is D, or 0 for any.
template <int Vectors, int Codes, int FixedD = 0>
void across_rows(const Task& t, Index row, float* columns) {
  constexpr int kWidth = Vectors * kLanes;
  const Index D = FixedD ? FixedD : t.D, rows = std::min<Index>(kWidth, t.rows - row);
  for (Index r = 0; r < kWidth; ++r)
    for (Index d = 0; d < D; ++d) columns[d * kWidth + r] = r < rows ? t.x[(row + r) * D + d] : 0;
  Best best[Vectors];
  for (Index k = t.first; k < t.last; k += Codes) {
    Vec sums[Codes][Vectors] = {};
    const float* codes[Codes];
    for (int c = 0; c < Codes; ++c) codes[c] = t.code(k + c);
    for (Index d = 0; d < D; ++d)
#pragma GCC unroll 8
      for (int c = 0; c < Codes; ++c)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          const Vec difference = load(columns + d * kWidth + v * kLanes) - codes[c][d];
          sums[c][v] += difference * difference;
        }
#pragma GCC unroll 8
    for (int c = 0; c < Codes; ++c)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) best[v].offer(sums[c][v], IntVec{} + int(k + c));
  }
  float distances[kWidth];
  int winners[kWidth];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    store(distances + v * kLanes, best[v].distance);
    std::memcpy(winners + v * kLanes, &best[v].code, sizeof(IntVec));
  }
  for (Index r = 0; r < rows; ++r) t.matches[row + r] = {distances[r], winners[r]};
}

// A lane per coordinate, for the rows from `row` on, which are too few to fill a vector.
void across_coordinates(const Task& t, Index row) {
  const Index whole = t.D / kLanes * kLanes;
  Best best[kLanes];
  for (Index k = t.first; k < t.last; k += kLanes)
    for (Index r = row; r < t.rows; ++r) {
      const float* x = t.x + r * t.D;
      Vec sums[kLanes];
#pragma GCC unroll 4
      for (int c = 0; c < kLanes; c += 4) {
        const float* codes[4] = {t.code(k + c), t.code(k + c + 1), t.code(k + c + 2), t.code(k + c + 3)};
        Vec four[4] = {};
        const auto add = [&](auto read) {
          for (int i = 0; i < 4; ++i) {
            const Vec difference = read(x) - read(codes[i]);
            four[i] += difference * difference;
          }
        };
        for (Index d = 0; d < whole; d += kLanes) add([&](const float* from) { return load(from + d); });
        if (whole < t.D) add([&](const float* from) { return load(from + whole, int(t.D - whole)); });
        for (int i = 0; i < 4; ++i) sums[c + i] = four[i];
      }
      best[r - row].offer(row_sums(sums), lane_numbers() + int(k));
    }
  for (Index r = row; r < t.rows; ++r) {
    Match match = nearest::no_match();
    for (int i = 0; i < kLanes; ++i)
      match = nearest::better(match, {best[r - row].distance[i], best[r - row].code[i]});
    t.matches[r] = match;
  }
}

void search(const Task& t, float* columns) {
  constexpr int kCodes = kLanes == 16 ? 8 : 4;  // with two vectors of rows, sums take half the registers
  if (t.D == 2 && t.rows > 2 * kLanes) return across_rows<4, 1, 2>(t, 0, columns);
  Index row = 0;
  for (; t.rows - row > kLanes * 3 / 2; row += 2 * kLanes) across_rows<2, kCodes>(t, row, columns);
  for (; row < t.rows; row += kLanes) {
    if (t.D >= kLanes && t.rows - row <= kLanes / 2) return across_coordinates(t, row);
    across_rows<1, 8>(t, row, columns);
  }
}

}  // namespace

template <class Isa>
void nearest_code(Isa, const nearest::Problem& p, int threads) {
  const Index rows = p.G * p.N, tiles = ceil_div(p.N, kRows);
  const Index shares = std::clamp<Index>(rows * p.K * p.D / kPerThread, 1, threads);
  // With few tiles of rows to go round, threads divide the codebook instead.
  const Index parts = p.G * tiles < 4 * shares ? shares : 1, tasks = parts * p.G * tiles;
  std::vector<Match> matches(parts * rows);
  std::vector<float> columns(shares * p.D * kRows);
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (shares > 1)
  for (Index share = 0; share < shares; ++share)
    for (Index task = tasks * share / shares; task < tasks * (share + 1) / shares; ++task) {
      const Index part = task / tiles / p.G, group = task / tiles % p.G, n = task % tiles * kRows;
      const Index row = group * p.N + n;
      search({p.x + row * p.D, p.codes + group * p.K * p.D, std::min(kRows, p.N - n), p.K * part / parts,
              p.K * (part + 1) / parts, p.D, &matches[part * rows + row]},
             columns.data() + share * p.D * kRows);
    }
  for (Index row = 0; row < rows; ++row) nearest::settle(p, row, matches.data(), parts);
}

template void nearest_code(Target, const nearest::Problem&, int);

}  // namespace maskedrl::cpu
