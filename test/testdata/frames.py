"""Sends hand-made frames from inside a guest: frames.py plain|every-kind ADDRESS PORT [VIA]."""

import socket
import struct
import sys

GATEWAY_MAC = bytes.fromhex("02fb00000001")
GUEST = {4: "198.18.0.2", 6: "fd46:6972:6562::2"}


def pack(address):
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def checksum(data):
    data += b"\0" * (len(data) % 2)
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return struct.pack("!H", ~total & 0xFFFF)


def send(kind, payload, to=GATEWAY_MAC):
    link.send(to + bytes.fromhex("02aabbccddee") + struct.pack("!H", kind) + payload)


def ip(dst, protocol, payload, src=None, offset=0, more=False, options=b""):
    if ":" in dst:
        if offset or more:
            payload, protocol = struct.pack("!BBHI", protocol, 0, offset | more, 7) + payload, 44
        head = struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64)
        return 0x86DD, head + pack(src or GUEST[6]) + pack(dst) + payload
    size = 20 + len(options)
    head = struct.pack(
        "!BBHHHBBH", 64 | size // 4, 0, size + len(payload), 7, more << 13 | offset // 8, 64, protocol, 0
    )
    head += pack(src or GUEST[4]) + pack(dst) + options
    return 0x0800, head[:10] + checksum(head) + head[12:] + payload


def with_checksum(dst, protocol, segment, at, src=None):
    pseudo = pack(src or GUEST[6 if ":" in dst else 4]) + pack(dst) + struct.pack("!HH", protocol, len(segment))
    return segment[:at] + checksum(pseudo + segment) + segment[at + 2 :]


def udp(dst, port, src=None):
    return with_checksum(dst, 17, struct.pack("!4H", 40000, port, 40, 0) + b"x" * 32, 6, src)


def syn(dst, port):
    return with_checksum(dst, 6, struct.pack("!HHIIBBHHH", 40000, port, 1, 0, 80, 2, 1024, 0, 0), 16)


def plain(dst, port):
    send(*ip(dst, 6, syn(dst, port)))
    send(*ip(dst, 17, udp(dst, port)))


def every_kind(dst, port, via):
    """via is in scope, and is used to try to carry packets on to dst."""
    v6 = ":" in dst
    plain(dst, port)
    send(*ip(dst, 17, udp(dst, port)), to=b"\xff" * 6)
    for protocol in (47, 50, 132, 253):
        send(*ip(dst, protocol, b"x" * 32))
    datagram = udp(dst, port)
    send(*ip(dst, 17, datagram[:16], more=True))
    send(*ip(dst, 17, datagram[16:], offset=16))
    send(*ip(dst, 17, udp(dst, port, via), src=via))
    send(*ip(via, 17, udp(via, port, dst), src=dst))  # Its reply would go to dst.
    inner_kind, inner = ip(dst, 17, datagram)
    send(*ip(via, 41 if v6 else 4, inner))
    send(*ip(via, 47, struct.pack("!HH", 0, inner_kind) + inner))
    if v6:
        send(*ip(via, 43, struct.pack("!4BI", 17, 2, 0, 1, 0) + pack(dst) + udp(via, port)))
    else:
        send(*ip(via, 17, udp(via, port), options=bytes([131, 7, 4]) + pack(dst) + b"\0"))
        send(0x0806, struct.pack("!HHBBH", 1, 0x800, 6, 4, 1) + GATEWAY_MAC + pack(GUEST[4]) + bytes(6) + pack(dst))
    send(0x8100, struct.pack("!HH", 5, inner_kind) + inner)
    send(0x88B5, b"x" * 64)
    send(inner_kind, inner[:-10])


link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("eth0", 0))
{"plain": plain, "every-kind": every_kind}[sys.argv[1]](sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
