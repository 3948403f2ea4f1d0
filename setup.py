"""Builds gpt2_kernels._cpu: the portable code once, and the kernels once per instruction set."""

import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprfchw"]
X86 = {
    "avx512_amd": ("avx512.h", [*AVX512, "-mavx512vnni", "-DGPT2_SPARE_ADDERS"]),
    "avx512_vnni": ("avx512.h", [*AVX512, "-mavx512vnni"]),
    "avx512": ("avx512.h", AVX512),
    "avx2": ("avx2.h", AVX2),
}
ARM = {"neon": ("neon.h", ["-march=armv8.2-a+dotprod"])}
INSTRUCTION_SETS: dict[str, tuple[str, list[str]]] = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(
    platform.machine(), {}
) | {"generic": ("generic.h", [])}

# No contraction: a multiply-add fused in one tile shape and not in another would break invariance.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-uninitialized"]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        def compile_for(isa: str) -> str:
            header, flags = INSTRUCTION_SETS[isa]
            objects: list[str] = self.compiler.compile(
                ["csrc/kernels/kernels.cpp"],
                output_dir=str(Path(self.build_temp, isa)),
                macros=[("GPT2_ISA", isa), ("GPT2_SIMD_HEADER", f'"{header}"')],
                extra_postargs=[*ext.extra_compile_args, *flags],
            )
            return objects[0]

        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(pool.map(compile_for, INSTRUCTION_SETS))
        super().build_extension(ext)


ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "gpt2_kernels._cpu",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/**/*.*", recursive=True)),
            cxx_std=17,
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
