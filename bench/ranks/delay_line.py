"""A link that delays every packet, for kernels without netem: two TUN devices and a queue between them.

    delay_line.py DEVICE DEVICE MILLISECONDS

It runs until it is ended. Packets pass whole, up to 64 KB, as with a card's segmentation offload.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
LONGEST_PACKET = 66_000


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return device


def main() -> None:
    near, far = map(open_device, sys.argv[1:3])
    delay = float(sys.argv[3]) / 1000
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for device in select.select([near, far], [], [], patience)[0]:
            packet = os.read(device, LONGEST_PACKET)
            under_way.append((time.monotonic() + delay, far if device == near else near, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            _, device, packet = under_way.popleft()
            with suppress(OSError):  # a device that is not up yet
                os.write(device, packet)


if __name__ == "__main__":
    main()
