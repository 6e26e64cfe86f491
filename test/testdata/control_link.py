"""Runs a command in the guest agent's own network namespace, as a workload with root could."""

import ctypes
import fcntl
import os
import sys

PIDFD_GETFD, SIOCGSKNS = 438, 0x894C

libc = ctypes.CDLL(None, use_errno=True)
sockets = [fd for fd in map(int, os.listdir("/proc/1/fd")) if os.path.exists(f"/proc/1/fd/{fd}")]
listener = min(fd for fd in sockets if os.readlink(f"/proc/1/fd/{fd}").startswith("socket:"))
copy = libc.syscall(PIDFD_GETFD, os.pidfd_open(1), listener, 0)
if libc.setns(fcntl.ioctl(copy, SIOCGSKNS), 0) != 0:
    raise OSError(ctypes.get_errno(), "setns")
os.execvp(sys.argv[1], sys.argv[1:])
