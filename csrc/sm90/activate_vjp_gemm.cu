// Backward through the second projection and the activation: gathered rows of dy times w_out, then dz.
#include "common/activation.cuh"
#include "sm90/row_job.cuh"
#include "sm90/staging.cuh"

namespace moecore::sm90 {

// Finishes a row or two of the warp's in each part, with those rows of z requested in the part before.
template <class T, ActivationKind kKind>
class ActivateVjpEpilogue {
  static constexpr int kRowsAtOnce = kKind == ActivationKind::kUngated ? 2 : 1;

 public:
  static constexpr int kRegisters = 224, kParts = kWarpRows / kRowsAtOnce;
  static constexpr bool kHasNarrowTiles = kKind != ActivationKind::kGated;

  using Outputs = StoredByLanes;

  __device__ ActivateVjpEpilogue(const RowGemm& problem, const Outputs&, Shared& shared, int warp)
      : problem_(problem), staging_(shared, warp), warp_(warp), n_(same_in_all_lanes(problem.n)) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    own_ = WarpRows::of(tile, warp_);
    done_ = 0;
    const int column = own_.column_tile * kTileColumns + lane_index() * kVector;
    rows_ = column < n_ ? own_.rows : 0;
    place_ = int64_t(own_.first_row) * z_width() + GateAndUpColumns(activation(), column, n_).first;
    out_ = problem_.out + int64_t(own_.first_row) * n_ + column;
    asm volatile("" : "+l"(place_), "+r"(rows_));  // or they are worked out again in every part
    if (activation().gated) asm volatile("" : "+l"(out_));
    weights_ = lane_index() < own_.rows ? problem_.plan.rows[own_.first_row + lane_index()].weight : 0.0f;
    request_rows();
    for (int ahead = kRowsAtOnce; ahead < kRowsAhead; ++ahead) prefetch_row(ahead);
    Piece upper;
    upper.pack_from<T>(sums, 0, shares_exponents());
    staging_.put(upper);
    lower_.pack_from<T>(sums, 1, shares_exponents());
  }

  __device__ bool is_busy() const { return done_ < own_.rows; }

  __device__ __forceinline__ void advance() {
    const int first = done_;
    ActivationVjp results[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const Floats gradient = unpack<T>(staging_.vector_of_row(first + i), shares_exponents());
      results[i] = activation_vjp<T>(activation(), __shfl_sync(kWholeWarp, weights_, first + i), gradient, z_[i],
                                     shares_exponents());
      staging_.leave_term(first + i, rows_ > 0 ? results[i].dot : 0.0f);
    }
    __syncwarp();  // the stores go out together: an earlier one would hold the arithmetic up
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) store_row(results[i]);
    request_rows();
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) prefetch_row(kRowsAhead - kRowsAtOnce + i);
    if (done_ % Piece::kRows == 0 || done_ >= own_.rows) {
      const float sum = staging_.sum_terms();
      const int summed_row = (first & Piece::kRows) + lane_index() / 4;
      if (lane_index() % 4 == 0 && summed_row < own_.rows) {
        problem_.dots[int64_t(own_.column_tile) * problem_.plan.most_rows + own_.first_row + summed_row] = sum;
      }
      staging_.put(lower_);
    }
  }

 private:
  static constexpr int kRowsAhead = 2 * kRowsAtOnce;  // in L2; further ahead is slower

  __device__ Activation activation() const { return problem_.activation.of_kind<kKind>(); }
  __device__ bool shares_exponents() const { return z_shares_exponents<T>(problem_); }
  __device__ int z_width() const { return activation().inputs_for(n_); }
  __device__ int to_second() const { return GateAndUpColumns(activation(), 0, n_).second; }

  __device__ void store_row(const ActivationVjp& result) {
    const bool exists = done_++ < rows_;
    if (exists) store_vector(problem_.dz + place_, result.dz.first);
    if (exists && activation().gated) store_vector(problem_.dz + place_ + to_second(), result.dz.second);
    if (exists && problem_.out) store_vector(activation().gated ? out_ : problem_.out + place_, result.weighted);
    place_ += z_width();
    out_ += n_;
  }

  __device__ void request_rows() {
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const Element* z = problem_.z + place_ + i * z_width();
      if (done_ + i < rows_) z_[i].first = load_last_time(z);
      if (done_ + i < rows_ && activation().gated) z_[i].second = load_last_time(z + to_second());
    }
  }

  __device__ void prefetch_row(int ahead) const {
    const bool takes_second = activation().has_halves() && place_ & kVector;  // two lanes share a sector
    const Element* z = problem_.z + place_ + ahead * z_width() + (takes_second ? n_ : 0);
    prefetch_to_l2(z, done_ + ahead < rows_);
  }

  const RowGemm& problem_;
  Staging staging_;
  Piece lower_;
  Preactivation z_[kRowsAtOnce]{};
  WarpRows own_{};
  int64_t place_;  // of this lane's next vector in z and dz
  Element* out_;
  float weights_;  // a row's in each lane
  int warp_, rows_, done_ = 0;
  const int n_;
};

void run_activate_vjp(Launcher& launcher, const RowGemm& problem) {
  launch_activating_gemm<ActivateVjpEpilogue>(launcher, "the sm90 activation gradient", problem);
}

}  // namespace moecore::sm90
