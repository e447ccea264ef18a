"""Compiling CUDA source with NVRTC, which needs no card. No kernel may spill registers."""

from functools import cache

_REPORT = "--ptxas-options=-v"


@cache
def compile_for_cards(source, options):
    from cupy_backends.cuda.libs import nvrtc

    for arch in ("sm_80", "sm_90"):
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, [f"-arch={arch}", "-ftz=true", _REPORT, *options])
            report = nvrtc.getProgramLog(program)
            assert " 0 bytes spill stores, 0 bytes spill loads" in report, f"{report}\n{source}"
            assert nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError:
            raise AssertionError(f"{nvrtc.getProgramLog(program)}\n{source}") from None
        finally:
            nvrtc.destroyProgram(program)
