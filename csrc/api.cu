// The C interface. docs/kernels.md follows a token through the passes behind it.
#include "api.h"

#include <cstddef>
#include <cstdio>

#include "common/driver.cuh"
#include "passes/backward.h"
#include "passes/forward.h"

namespace moecore {

// Selecting a device changes the thread's context, which the caller's other libraries rely on.
class KeepContext {
 public:
  KeepContext() {
    static const auto get = driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
    is_known_ = get && get(&context_) == CUDA_SUCCESS;
  }

  ~KeepContext() {
    static const auto set = driver_function<decltype(&cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (is_known_ && set) set(context_);
  }

 private:
  CUcontext context_;
  bool is_known_;
};

const char* run_pass(const MoecoreCall& call, void (*pass)(Launcher&, const MoecoreCall&)) {
  const KeepContext keep;
  Launcher launcher(int(call.device), call.stream, call.is_bfloat16);
  if (launcher.ok()) pass(launcher, call);
  if (launcher.ok()) return nullptr;
  thread_local char text[256];
  snprintf(text, sizeof text, "%s: %s (%s)", launcher.failed_step(), cudaGetErrorString(launcher.status()),
           cudaGetErrorName(launcher.status()));
  return text;
}

struct Description {
  char text[8192];

  Description() {
    int used = 0;
#define MOECORE_DESCRIBE_FIELD(type, name) \
  used += snprintf(text + used, sizeof text - used, " " #type ":" #name ":%zu", offsetof(Struct, name));
#define MOECORE_DESCRIBE_STRUCT(name, FIELDS)                      \
  {                                                                \
    using Struct = name;                                           \
    used += snprintf(text + used, sizeof text - used, "\n" #name); \
    FIELDS(MOECORE_DESCRIBE_FIELD)                                 \
  }
    MOECORE_STRUCTS(MOECORE_DESCRIBE_STRUCT)
  }
};

}  // namespace moecore

int moecore_abi_version() { return kMoecoreAbiVersion; }

int moecore_has_sm90_kernels() { return MOECORE_SM90; }

const char* moecore_describe_structs() {
  static const moecore::Description description;
  return description.text + 1;
}

int64_t moecore_workspace_bytes(const MoecoreCall* call, int backward) {
  return backward ? moecore::BackwardWorkspace(*call).bytes : moecore::forward_workspace_bytes(*call);
}

const char* moecore_forward(const MoecoreCall* call) { return moecore::run_pass(*call, moecore::forward); }

const char* moecore_backward(const MoecoreCall* call) { return moecore::run_pass(*call, moecore::backward); }
