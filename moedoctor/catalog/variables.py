"""The environment variables through which flags and folders reach the compilers."""

import re

NVCC_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
FLAG_VARIABLES = ("CXX", "CXXFLAGS", "CFLAGS", "CPPFLAGS", *NVCC_FLAG_VARIABLES, "NVCC_FLAGS", "NVCCFLAGS", "CUDAFLAGS")
INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "CUDA_INC_PATH")

CCBIN_FLAG = re.compile(r"""(?<!\S)(?:-ccbin|--compiler-bindir)(?:=|\s+)(?:"([^"]+)"|(\S+))""")
