"""Tells whether the exception that is being handled will propagate and end the attempt.

A `finally` that checkpoints a partial answer for a cancel also runs on a crash. If that checkpoint
committed, the retry would not know how far the run had got, and would repeat its events. By
contrast, a checkpoint in an `except` block that handles the error is an ordinary one.

`sys.exception()` is set in both cases. They differ in how the block ends, so this follows the
bytecode of the function that caught the exception, from where it is now to the end of the block.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import Literal

type Fate = Literal["handled", "raised again", "passing through"]

_END_OF_EXCEPT, _END_OF_FINALLY, _RAISE = "POP_EXCEPT", "RERAISE", "RAISE_VARARGS"
_BLOCK_ENDS = _END_OF_EXCEPT, _END_OF_FINALLY, _RAISE, "RETURN_VALUE"


def fate_of_current_exception() -> Fate:
    """Predicts what becomes of the current exception when the block that is running ends.

    It is "passing through" in a `finally` block, and in the exit of a `with`.
    """
    if not ((error := sys.exception()) and error.__traceback__):
        return "handled"
    frame = error.__traceback__.tb_frame
    return _fate_at(frame.f_code, frame.f_lasti)


@lru_cache(256)
def _fate_at(code: CodeType, offset: int) -> Fate:
    instructions = {one.offset: one for one in dis.get_instructions(code)}
    to_visit = [max(start for start in instructions if start <= offset)]
    ends = set()
    while to_visit:
        if not (instruction := instructions.pop(to_visit.pop(), None)):
            continue
        if instruction.opname in _BLOCK_ENDS:
            ends.add(instruction.opname)
            continue
        if instruction.jump_target is not None:
            to_visit.append(instruction.jump_target)
        # A JUMP_ opcode is unconditional, and never falls through.
        if not instruction.opname.startswith("JUMP_"):
            to_visit.append(instruction.end_offset)
    if _END_OF_FINALLY in ends:
        return "passing through"
    return "raised again" if ends == {_RAISE} else "handled"
