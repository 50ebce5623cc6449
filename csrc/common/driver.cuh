// The driver's own functions, found at run time: the library does not link to it.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace moecore {

// Null where there is no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  return reinterpret_cast<Function>(function);
}

}  // namespace moecore
