"""The code that runs on the device. Arguments in capitals are fixed when a kernel is compiled.

Only those are annotated, because Triton reads an annotation as an instruction.

A scalar condition never meets a block in `&` or `|`: the interpreter would turn the mask into integers.
"""
