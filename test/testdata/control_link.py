"""Runs a command in the guest agent's own network namespace, as a workload with root could."""

import ctypes
import fcntl
import os
import socket
import sys

PIDFD_GETFD, SIOCGSKNS = 438, 0x894C

libc = ctypes.CDLL(None, use_errno=True)
sockets = [fd for fd in map(int, os.listdir("/proc/1/fd")) if os.path.exists(f"/proc/1/fd/{fd}")]
copies = [
    socket.socket(fileno=libc.syscall(PIDFD_GETFD, os.pidfd_open(1), fd, 0))
    for fd in sockets
    if os.readlink(f"/proc/1/fd/{fd}").startswith("socket:")
]
listener = next(copy for copy in copies if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
if libc.setns(fcntl.ioctl(listener, SIOCGSKNS), 0) != 0:
    raise OSError(ctypes.get_errno(), "setns")
os.execvp(sys.argv[1], sys.argv[1:])
