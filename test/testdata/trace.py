"""Attaches to a process as a debugger, without stopping it, and leaves at once."""

import ctypes
import sys

PTRACE_SEIZE = 0x4206

if ctypes.CDLL(None, use_errno=True).ptrace(PTRACE_SEIZE, int(sys.argv[1]), None, None) != 0:
    raise OSError(ctypes.get_errno(), "ptrace")
