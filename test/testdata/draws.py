"""Notes the time, some of the kernel's randomness and the host name, again and again."""

import os
import socket
import time

with open("/dev/shm/draws", "w", buffering=1) as draws:
    for _ in range(100_000):
        if os.path.exists("/run/stop"):
            break
        print(time.time_ns(), os.urandom(8).hex(), socket.gethostname(), file=draws)
        time.sleep(0.005)
