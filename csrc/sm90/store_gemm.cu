// Sorted rows times a matrix: the second projection, and the rows of dx.
#include "sm90/row_job.cuh"
#include "sm90/store_epilogue.cuh"

namespace moecore::sm90 {

static void run_store(Launcher& launcher, const RowGemm& problem) {
  launcher.with_element_type([&](auto type) {
    launch_row_gemm<decltype(type), StoreEpilogue<decltype(type)>, false>(launcher, "an sm90 product", problem);
  });
}

int run(Launcher& launcher, const RowGemm& problem) {
  if (problem.epilogue == Epilogue::kStore) run_store(launcher, problem);
  if (problem.epilogue == Epilogue::kActivate) run_activate(launcher, problem);
  if (problem.epilogue == Epilogue::kActivateVjp) run_activate_vjp(launcher, problem);
  return kTileColumns;
}

}  // namespace moecore::sm90
