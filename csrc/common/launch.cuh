// Launching kernels on one stream, each allowed to start while the one before it drains.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace moecore {

struct Bfloat16 {};
struct Float16 {};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// Keeps the first failure, and launches nothing after it.
class Launcher {
 public:
  Launcher(int device, void* stream, bool is_bfloat16)
      : device_(device), stream_(static_cast<cudaStream_t>(stream)), is_bfloat16_(is_bfloat16) {
    check(cudaSetDevice(device), "selecting the device");
  }

  int attribute(cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device_), "asking about the device");
    return value;
  }

  bool is_bfloat16() const { return is_bfloat16_; }

  template <class Body>
  void with_element_type(Body body) const {
    is_bfloat16_ ? body(Bfloat16{}) : body(Float16{});
  }

  void clear(void* memory, size_t bytes) {
    if (ok()) check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing memory");
  }

  void copy(void* target, const void* source, size_t bytes) {
    if (ok() && bytes) check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream_), "copying rows");
  }

  template <auto kKernel, class... Parameters>
  void launch(const char* name, Grid grid, const Parameters&... parameters) {
    if (grid.blocks > INT_MAX) check(cudaErrorInvalidConfiguration, name);
    if (grid.blocks == 0 || !ok()) return;
    const void* kernel = reinterpret_cast<const void*>(kKernel);
    static std::atomic<int> ptx_versions[kRememberedDevices];
    int ptx_version = device_ < kRememberedDevices ? ptx_versions[device_].load() : 0;
    if (ptx_version == 0) {
      ptx_version = prepare(kernel, name);
      if (!ok()) return;
      if (device_ < kRememberedDevices) ptx_versions[device_] = ptx_version;
    }
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    // Code made for an older GPU lacks wait_for_previous_kernel, even where the driver compiles it for a newer one.
    const unsigned attributes = ptx_version >= 90;
    const cudaLaunchConfig_t config{
        dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.shared_bytes), stream_, &overlap, attributes};
    void* arguments[] = {const_cast<Parameters*>(&parameters)...};
    check(cudaLaunchKernelExC(&config, kernel, arguments), name);
  }

  void check(cudaError_t status, const char* step) {
    if (!ok() || status == cudaSuccess) return;
    status_ = status;
    failed_step_ = step;
  }

  bool ok() const { return status_ == cudaSuccess; }
  cudaError_t status() const { return status_; }
  const char* failed_step() const { return failed_step_; }

 private:
  static constexpr int kRememberedDevices = 64;

  int prepare(const void* kernel, const char* name) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), name);
    const int dynamic_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), name);
    return attributes.ptxVersion;
  }

  int device_;
  cudaStream_t stream_;
  bool is_bfloat16_;
  cudaError_t status_ = cudaSuccess;
  const char* failed_step_ = nullptr;
};

// Every kernel calls this before it touches what an earlier one wrote. From then on the next may start its prologue.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For a kernel that waits only at its end.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace moecore
