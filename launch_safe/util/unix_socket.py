"""Tells who is at the other end of an abstract Unix socket, which any user can connect to."""

import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def peer_uid(connection: socket.socket) -> int:
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(found)[1])
