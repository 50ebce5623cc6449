// The first projection: gathered rows times w_in, then the activation, taken from the float32 sums.
#include "common/activation.cuh"
#include "sm90/row_job.cuh"
#include "sm90/staging.cuh"

namespace moecore::sm90 {

// Sends out one piece of activations and then, in training, the two pieces of z.
template <class T, ActivationKind kKind>
class ActivateEpilogue {
 public:
  static constexpr int kRegisters = 224, kParts = 3;
  static constexpr bool kHasNarrowTiles = false;

  struct Outputs {
    Destination out, z[2]{};  // of a tile's left and right half: the gates and the ups, or all of z for both

    Outputs(Launcher& launcher, const RowGemm& problem)
        : out(Destination::sorted_rows(launcher, problem.plan, problem.out, problem.n, problem.n)) {
      const int stride = problem.z_width(), width = problem.activation.has_halves() ? problem.n : stride;
      for (int half = 0; half < 2 && problem.z; ++half) {
        z[half] = Destination::sorted_rows(launcher, problem.plan, problem.z + half * (stride - width), width, stride);
      }
    }
  };

  __device__ ActivateEpilogue(const RowGemm& problem, const Outputs& outputs, Shared& shared, int warp)
      : problem_(problem), outputs_(outputs), staging_(shared, warp), warp_(warp) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    const Activation activation = this->activation();
    own_ = WarpRows::of(tile, warp_);
    if (problem_.bias) add_bias<T>(sums, problem_, tile);
    if constexpr (kKind == ActivationKind::kSwiglu) {
      const Silu<T> silu{1.0f};
      stage_gated(sums, false, [&](float gate, float up) { return silu(gate).value * up; });
    } else if constexpr (kKind == ActivationKind::kGated) {
      with_function<T>(activation, [&](auto function) {
        stage_gated(sums, activation.interleaved, [&](float gate, float up) {
          return function(clamp_gate(activation, gate)).value * clamp_up(activation, up);
        });
      });
    } else {
      // There is room for one piece, so the upper rows leave at once.
      with_function<T>(activation, [&](auto function) { stage_ungated(sums, 0, function); });
      send_ungated(0);
      with_function<T>(activation, [&](auto function) { stage_ungated(sums, 1, function); });
    }
    z_[0].template pack_from<T>(sums, 0, z_shares_exponents<T>(problem_));
    z_[1].template pack_from<T>(sums, 1, z_shares_exponents<T>(problem_));
    sent_ = -Piece::kRows;
  }

  __device__ bool is_busy() const { return sent_ < (problem_.z ? kWarpRows : 0); }

  __device__ __forceinline__ void advance() {
    if (sent_ >= 0) {
      sent_ == 0 ? staging_.replace(z_[0]) : staging_.replace(z_[1]);
      send_z(sent_);
    } else if (activation().gated) {
      send_gated();
    } else {
      send_ungated(Piece::kRows);
    }
    sent_ += Piece::kRows;
  }

 private:
  static constexpr int kHalfBlocks = Accumulators::kBlocks / 2;

  __device__ Activation activation() const { return problem_.activation.of_kind<kKind>(); }

  // Sixteen rows of 128 make one piece, with each lower row beside its upper one.
  template <class Gate>
  __device__ __forceinline__ void stage_gated(Accumulators& sums, bool interleaved, Gate gate) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < Accumulators::kBlocks; ++i) {
      const int block = i % kHalfBlocks, lower = i / kHalfBlocks;
      const auto output = [&](int column) {
        return gate(interleaved ? sums.at(2 * block + column, lower, 0) : sums.at(block, lower, column),
                    interleaved ? sums.at(2 * block + column, lower, 1) : sums.at(block + kHalfBlocks, lower, column));
      };
      piece.blocks[i] = pack<T>(output(0), output(1));
    }
    staging_.replace(piece);
  }

  template <class Function>
  __device__ __forceinline__ void stage_ungated(Accumulators& sums, int lower, Function function) {
    Piece piece;
#pragma unroll
    for (int block = 0; block < Accumulators::kBlocks; ++block) {
      piece.blocks[block] = pack<T>(function(sums.at(block, lower, 0)).value, function(sums.at(block, lower, 1)).value);
    }
    staging_.replace(piece);
  }

  __device__ void send_gated() const {
    if (activation().interleaved) {  // then a lane made outputs i and i + 4 of each eight
#pragma unroll 2
      for (int row = 0; row < Piece::kRows; ++row) {
        const uint4 v = staging_.vector_of_row(row);
        staging_.set_vector_of_row(
            row, {low_halves(v.x, v.y), low_halves(v.z, v.w), high_halves(v.x, v.y), high_halves(v.z, v.w)});
      }
    }
    const int column = own_.column_tile * Piece::kHalfColumns;
    staging_.send({outputs_.out, {column, own_.first_row}, own_.rows},
                  {outputs_.out, {column, own_.first_row + Piece::kRows}, own_.rows - Piece::kRows});
  }

  __device__ void send_ungated(int first) const {
    staging_.send(outputs_.out, {own_.column_tile * kTileColumns, own_.first_row + first}, own_.rows - first);
  }

  __device__ void send_z(int first) const {
    const bool has_halves = activation().has_halves();
    const int left = own_.column_tile * (has_halves ? Piece::kHalfColumns : kTileColumns);
    const int right = has_halves ? left : left + Piece::kHalfColumns, top = own_.first_row + first;
    staging_.send({outputs_.z[0], {left, top}, own_.rows - first}, {outputs_.z[1], {right, top}, own_.rows - first});
  }

  const RowGemm& problem_;
  const Outputs& outputs_;
  Staging staging_;
  Piece z_[2];
  WarpRows own_;
  int warp_, sent_ = kWarpRows;  // rows of z; negative while the activations go
};

void run_activate(Launcher& launcher, const RowGemm& problem) {
  launch_activating_gemm<ActivateEpilogue>(launcher, "the sm90 first projection", problem);
}

}  // namespace moecore::sm90
