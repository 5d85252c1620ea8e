// Nearest code. Distances live in registers only, and the codebook is read where it lies.
#include "cpu/nearest_code.h"

#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

using nearest::Match;

constexpr Index kRows = 4 * kLanes;    // rows in one task
constexpr Index kPerThread = 1 << 18;  // fewer squared differences do not repay waking a thread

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

// columns[d * pitch] = coordinate d of the rows of x from `first` on, or zero past the last of `rows`.
MASKEDRL_INLINE void to_columns(const float* x, Index first, Index rows, Index D, Vec* columns, int pitch) {
  if (D <= 2 && first + kLanes <= rows) {
    for (int r = 0; r < kLanes; ++r)
      for (Index d = 0; d < D; ++d) columns[d * pitch][r] = x[(first + r) * D + d];
    return;
  }
  for (Index d = 0; d < D; d += kLanes) {
    const int count = lanes_left(D - d);
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r)
      square[r] = first + r < rows ? load(x + (first + r) * D + d, count) : Vec{};
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      if (i < count) columns[(d + i) * pitch] = square[i];
  }
}

// A lane per row: Vectors * kLanes rows from `row` on meet Codes codes at a time. FixedD is D, or 0 for any.
template <int Vectors, int Codes, int FixedD = 0>
void across_rows(const Task& t, Index row, Vec* columns) {
  constexpr int kWidth = Vectors * kLanes;
  const Index D = FixedD ? FixedD : t.D, rows = std::min<Index>(kWidth, t.rows - row);
  for (int v = 0; v < Vectors; ++v) to_columns(t.x + row * D, v * kLanes, rows, D, columns + v, Vectors);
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
          const Vec difference = columns[d * Vectors + v] - codes[c][d];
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

void search(const Task& t, Vec* columns) {
  constexpr int kCodes = kLanes == 16 ? 8 : 4;  // with two vectors of rows, sums take half the registers
  if (t.D == 2 && t.rows > 2 * kLanes) return across_rows<4, 1, 2>(t, 0, columns);
  Index row = 0;
  const auto two_vectors = t.last - t.first > 4 ? across_rows<2, kCodes> : across_rows<2, 2>;
  for (; t.rows - row > kLanes * 3 / 2; row += 2 * kLanes) two_vectors(t, row, columns);
  for (; row < t.rows; row += kLanes) {
    // In steps for each code. Adding up lanes costs a row about three, and keeping the best costs two.
    if (t.rows - row < kLanes && (t.rows - row) * (ceil_div(t.D, kLanes) + 3) < t.D + 2)
      return across_coordinates(t, row);
    across_rows<1, 8>(t, row, columns);
  }
}

}  // namespace

template <class Isa>
void nearest_code(Isa, const nearest::Problem& p, int threads) {
  const Index rows = p.G * p.N, tiles = ceil_div(p.N, kRows);
  const Index shares = std::clamp<Index>(rows * (p.K + 8) * (p.D + 2) / kPerThread, 1, threads);
  // With few tiles of rows to go round, threads divide the codebook instead.
  const Index parts = p.G * tiles < 4 * shares && p.K >= 32 * shares ? shares : 1,
              tasks = parts * p.G * tiles;
  const std::unique_ptr<Match[]> matches(new Match[parts * rows]);
  const Scratch columns(shares * p.D * kRows);
  const auto work = [&](Index turn) {
    const Range mine = share(tasks, turn, shares);
    for (Index task = mine.begin; task < mine.end; ++task) {
      const Index part = task / tiles / p.G, group = task / tiles % p.G, n = task % tiles * kRows;
      const Index first = group * p.N + n, count = std::min(kRows, p.N - n);
      const Range codes = share(p.K, part, parts);
      search({p.x + first * p.D, p.codes + group * p.K * p.D, count, codes.begin, codes.end, p.D,
              &matches[part * rows + first]},
             columns.vectors() + turn * p.D * kRows / kLanes);
      for (Index row = first; parts == 1 && row < first + count; ++row)
        nearest::settle(p, row, &matches[0], 1);
    }
  };
  if (shares == 1) return work(0);  // even a region of one thread takes longer than a small search
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (Index turn = 0; turn < shares; ++turn) work(turn);
  for (Index row = 0; parts > 1 && row < rows; ++row) nearest::settle(p, row, &matches[0], parts);
}

template void nearest_code(Target, const nearest::Problem&, int);

}  // namespace maskedrl::cpu
