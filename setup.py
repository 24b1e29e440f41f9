"""The C extension. Everything else is declared in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/torchxb_kernels/native/csrc")
# One abi3 wheel serves every Python from 3.10 on, except the free-threaded builds.
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# Windows has one pyconfig.h for both builds, so it does not define Py_GIL_DISABLED itself.
ABI_MACRO = ("Py_GIL_DISABLED", "1") if IS_FREE_THREADED else ("Py_LIMITED_API", "0x030A0000")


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
            define_macros=[ABI_MACRO],
            py_limited_api=not IS_FREE_THREADED,
            optional=True,  # without a compiler, the NumPy kernels take over with a warning
        )
    ],
    cmdclass={"build_ext": BuildWithFlags},
    options={} if IS_FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp310"}},
)
