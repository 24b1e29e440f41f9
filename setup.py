"""The C extension. Everything else is declared in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/torchxb_kernels/native/csrc")


class BuildWithFlags(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/std:c11", "/O2", "/fp:precise"]
        else:
            ext.extra_compile_args = ["-std=c11", "-O3", "-fvisibility=hidden", "-ffp-contract=off"]
            ext.libraries = ["m"]
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "torchxb_kernels.native._native",
            sources=sorted(path.as_posix() for path in SOURCES.rglob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            include_dirs=[SOURCES.as_posix()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # without a compiler, the NumPy kernels take over with a warning
        )
    ],
    cmdclass={"build_ext": BuildWithFlags},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
