"""Source that was written for another torch."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import FOUND, NO_HEADER, NO_MEMBER, UNDECLARED

SIGNATURES = (
    Signature(
        "torch.too-old",
        *NO_HEADER,
        *UNDECLARED,
        name=r"torch/(csrc/stable|headeronly)/.+|c10/util/Float[48]_\w+\.h|TORCH_(CHECK|LIBRARY\w*|INTERNAL_ASSERT)"
        r"|C10_CUDA_KERNEL_LAUNCH_CHECK|AT_DISPATCH_(SWITCH|CASE\w*)",
        says="This torch has no {name}, which came in a later release",
    ),
    Signature(
        "torch.api-removed",
        *NO_HEADER,
        name=r"(.*/)?TH(C|CUNN|NN)?/.+|THC?(General|Tensor)?\.h|torch/csrc/(utils/python_stub|generic/.+)\.h",
        says="torch no longer has {name}",
    ),
    Signature(
        "torch.api-removed",
        *NO_HEADER,
        name=r"(ATen|c10d?|caffe2|torch/(csrc|headeronly))/(?!ATen\.h|cuda/impl/cuda_cmake).+|torch/tensor\.h",
        says="This torch has no {name}: the source was written for another release",
    ),
    Signature(
        "torch.api-removed",
        r"no instance of (?:overloaded function|constructor) '(?!c10::optional)(?P<name>(?:at|c10d?"
        r"|torch)::[\w:]{1,99})",
        r"no matching function for call to '(?P<name>(?:at|c10d?|torch)::[\w:]{1,99})",
        r"too (?:few|many) arguments to function '[^'(]{0,99}?(?P<name>(?:at|c10d?|torch)::[\w:]{1,99})\(",
        r"conversion from '(?:const )?(?P<name>(?:at|c10d?|torch)::[\w:]{1,99})[^']{0,99}' to non-scalar type",
        r"cannot convert '(?:const )?(?P<name>(?:at|c10d?|torch)::[\w:]{1,99})",
        r"invalid (?:user-defined )?conversion from '[^']{1,200}' to '(?P<name>(?:at|c10d?|torch)::[\w:]{1,99})",
        r"no match for 'operator\S{1,3}' \(operand types are '(?:const )?(?P<name>(?:at|c10|torch)::\w{1,60})",
        r"call of overloaded '[^'(]{1,60}\((?:const )?(?P<name>(?:at|c10|torch)::\w{1,60})",
        r"cannot convert '[^']{1,99}' to '(?:const )?(?P<name>(?:at|c10d?|torch)::\w{1,60})",
        r"could not convert '[^']{1,200}' from '[^']{1,99}' to '(?:const )?"
        r"(?P<name>(?:at|c10d?|torch)::\w{1,60})",
        r"invalid initialization of reference of type '(?:const )?(?P<name>(?:at|c10|torch)::\w{1,60})&' from",
        r"no suitable (?:constructor|user-defined conversion|conversion function) (?:exists to convert )?from "
        r"'(?:const )?(?:at|c10|torch)::[^']{1,99}' to '(?:const )?(?P<name>(?:at|c10|torch)::\w{1,60})",
        role="symptom",
        says="This torch's {name} takes other arguments: the source was probably written for another release",
    ),
    Signature(
        "torch.too-old",
        r"module 'torch(?:\.\w{1,20})?' has no attribute '(?P<name>float[48]_\w+|uint(?:16|32|64)|compiler?|library|xpu"
        r"|amp|fx|func|export|autocast|accelerator|custom_op|register_fake|inference_mode"
        r"|scaled_dot_product_attention|get_default_device)'",
        may_be_harmless=True,
        role="symptom",
        says="This torch has no {name}, which came in a later release",
    ),
    Signature(
        "torch.too-old",
        r"infer_schema\(func\): (?:Parameter \w{1,60}|Return) has unsupported type list\[",
        role="symptom",
        says="This torch cannot read a package's annotations, which a later release can",
    ),
    Signature(
        "torch.api-removed",
        r"cannot import name '(?P<name>\w{1,99})' from 'torch(?:\.[\w.]{1,99})?'(?! \(unknown)",
        r"module 'torch(?:\.(?!_C'|ops)[\w.]{1,60})?' has no attribute '(?!(?:__version__|nn|cuda|Tensor|version)')"
        r"(?P<name>\w{1,60})'",
        r"No module named '(?P<name>torch\.(?!_C')[\w.]{1,99})'(?!;)",
        may_be_harmless=True,
        role="symptom",
        says="This torch has no {name}: the code was written for an older or a later release",
    ),
    Signature(
        "torch.too-old",
        r"(?:Error|Exception): [^:]{0,80}requires (?:Py)?torch (?:version )?(?:>= ?)(?P<needed>\d\.\d{1,2})" + FOUND,
        r"(?:Error|Exception): [^:]{0,80}requires (?:Py)?torch (?P<needed>\d\.\d{1,2})\S{0,3} or (?:newer"
        r"|later|higher)",
        says="The project needs torch {needed} or later",
    ),
    Signature(
        "torch.api-removed",
        *UNDECLARED,
        name=r"TH[A-Z][A-Za-z]*[a-z]\w*|THC_\w+|(AT|TORCH|C10)_[A-Z_\d]+|(c10d|at::\w+|c10::\w+)(::\w+)*"
        r"|D?CHECK_(EQ|NE|[LG][ET])",
        says="This torch has no {name}: the source was written for another release",
    ),
    Signature(
        "torch.api-removed",
        r"incomplete (?:class |definition of )?type '(?:const |class |struct )*(?P<name>at::Tensor|at_Tensor_Impl"
        r"|TH[A-Z]\w{1,30})\b",
        role="symptom",
        says="This torch's headers no longer define {name} where the source expects it",
    ),
    Signature(
        "torch.api-removed",
        r"(?:convert|conversion(?: function)?)(?: argument \d)?(?: from)? '(?:const )?(?:at::)?(?P<name>Deprecated)"
        r"TypeProperties' to '[\w:]{0,30}ScalarType",
        says="This torch no longer takes a tensor's type() for its scalar_type()",
    ),
    Signature(
        "torch.api-removed",
        *NO_MEMBER,
        name=r"(?!.*DriverAPI)(at|c10d?|torch|caffe2)(::.*)?",
        says="This torch has no {name}::{member}: the source was written for another release",
    ),
    Signature(
        "torch.api-removed",
        r"torch\.utils\.ffi is deprecated",
        r"Legacy autograd function with non-static forward method is deprecated",
        r"No module named '?torch\.(?:_six|utils\.ffi|legacy|utils\.serialization)",
        r"module 'torch' has no attribute '_six'",
        r"TypeError: _(?:write_ninja_file|run_ninja_build|jit_compile|get_cuda_arch_flags)\w{0,40}\(\) "
        r"(?:got an|missing|takes)",
        r"no matching function for call to 'c10d::ProcessGroupNCCL::",
        r"no matching function for call to '\w{1,60}::(?:broadcastUniqueNCCLID|getNCCLComm)",
    ),
)
