"""Compiling CUDA source with NVRTC, which needs no card."""

from functools import cache


@cache
def compile_for_cards(source, options):
    from cupy_backends.cuda.libs import nvrtc

    for arch in ("sm_80", "sm_90"):
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, [f"-arch={arch}", "-ftz=true", *options])
            assert nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError:
            raise AssertionError(f"{nvrtc.getProgramLog(program)}\n{source}") from None
        finally:
            nvrtc.destroyProgram(program)
