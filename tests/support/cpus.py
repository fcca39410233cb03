"""CPUs to compile the kernels for, whatever this machine has."""

from llvmlite import binding

from sessionstore.engine.kernels.target import Target

binding.initialize_all_targets()
binding.initialize_all_asmprinters()

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = Target(_X86, "haswell", "+avx2,+fma,+f16c")
AVX_VNNI = Target(_X86, "alderlake", "+avx2,+fma,+f16c,+avxvnni")
AVX512 = Target(_X86, "skylake-avx512", "+avx512f,+avx512bw")
AVX512_VNNI = Target(_X86, "cascadelake", "+avx512f,+avx512bw,+avx512vnni")
CORTEX_A53 = Target(_ARM, "cortex-a53", "")
CORTEX_A76 = Target(_ARM, "cortex-a76", "+dotprod")
