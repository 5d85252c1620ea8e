// Nearest code, tiled like a matrix product whose results never leave the registers. The includer supplies
// `launch`.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"

namespace maskedrl::cuda {
namespace code_search {

using nearest::Match;
using nearest::Problem;

// A block is kSide x kSide threads, each with kEach rows by kEach codes of a square tile.
constexpr int kSide = 16, kEach = 4, kThreads = kSide * kSide, kTile = kSide * kEach;
constexpr int kDepth = 16;  // coordinates in shared memory at a time

// Blocks divide the codebook into parts until there are two for each multiprocessor of a large card.
constexpr Index kEnoughBlocks = 256;
constexpr Index kMostParts = 64;  // which one thread then merges

struct Plan {
  Index row_tiles, parts;
};

inline Plan plan(const Problem& p) {
  const Index row_tiles = ceil_div(p.N, kTile),
              wanted = ceil_div(kEnoughBlocks, std::max<Index>(1, p.G * row_tiles));
  return {row_tiles, std::min({wanted, kMostParts, ceil_div(p.K, kTile)})};
}

using Tile = float[kDepth][kTile + 1];  // the odd width spreads a vector's coordinates over the banks

// tile[d][v] = coordinate `first` + d of vector v, or zero past either end.
__device__ __forceinline__ void load_tile(Tile& tile, const float* vectors, Index count, Index first,
                                          Index D) {
  const int d = threadIdx.x % kDepth;
  for (int v = threadIdx.x / kDepth; v < kTile; v += kThreads / kDepth)
    tile[d][v] = v < count && first + d < D ? vectors[v * D + first + d] : 0;
}

// matches[part][row] = the row's best among that part's codes.
__global__ void search(Problem p, Plan plan, Match* matches) {
  __shared__ Tile rows, codes;
  __shared__ Match found[kSide][kTile + 1];
  const Index part = blockIdx.x % plan.parts, row_tile = blockIdx.x / plan.parts;
  const Index group = row_tile / plan.row_tiles, n = row_tile % plan.row_tiles * kTile, row = group * p.N + n;
  const int code_lane = threadIdx.x % kSide, row_lane = threadIdx.x / kSide;

  Match best[kEach];
  for (Match& match : best) match = nearest::no_match();
  for (Index k = part * kTile; k < p.K; k += plan.parts * kTile) {
    float sums[kEach][kEach] = {};
    for (Index first = 0; first < p.D; first += kDepth) {
      load_tile(rows, p.x + row * p.D, p.N - n, first, p.D);
      load_tile(codes, p.codes + (group * p.K + k) * p.D, p.K - k, first, p.D);
      __syncthreads();
      const int depth = p.D - first < kDepth ? int(p.D - first) : kDepth;
      for (int d = 0; d < depth; ++d)
        for (int r = 0; r < kEach; ++r)
          for (int c = 0; c < kEach; ++c) {
            const float difference = rows[d][r * kSide + row_lane] - codes[d][c * kSide + code_lane];
            sums[r][c] += difference * difference;
          }
      __syncthreads();  // before the next loads overwrite the tiles
    }
    for (int c = 0; c < kEach; ++c) {
      const Index code = k + c * kSide + code_lane;
      for (int r = 0; r < kEach; ++r)
        if (code < p.K) best[r] = nearest::better(best[r], {sums[r][c], int(code)});
    }
  }

  for (int r = 0; r < kEach; ++r) found[code_lane][r * kSide + row_lane] = best[r];
  __syncthreads();
  if (threadIdx.x >= kTile || n + threadIdx.x >= p.N) return;
  Match match = found[0][threadIdx.x];
  for (int lane = 1; lane < kSide; ++lane) match = nearest::better(match, found[lane][threadIdx.x]);
  matches[part * p.G * p.N + row + threadIdx.x] = match;
}

__global__ void merge(Problem p, Index parts, const Match* matches) {
  const Index row = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (row < p.G * p.N) nearest::settle(p, row, matches, parts);
}

}  // namespace code_search

Index nearest_code_scratch(const nearest::Problem& p) { return code_search::plan(p).parts * p.G * p.N; }

void nearest_code(const nearest::Problem& p, nearest::Match* scratch, Stream stream) {
  using namespace code_search;
  const Plan tiles = plan(p);
  launch(search, p.G * tiles.row_tiles * tiles.parts, kThreads, stream, p, tiles, scratch);
  launch(merge, ceil_div(p.G * p.N, kThreads), kThreads, stream, p, tiles.parts, scratch);
}

}  // namespace maskedrl::cuda
