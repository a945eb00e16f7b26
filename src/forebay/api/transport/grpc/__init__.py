"""The gRPC transport: one port, which all the gRPC services share, and the bounds on each call.

This package speaks HTTP/2 itself. grpcio's server costs more for a call than all the rest of a small inference does,
and it hands over a message only once it has read and inflated it, which is too late to charge the memory.

    server.py      accepts connections, and starts a task for each call
    connection.py  reads a connection's frames (frames.py, headers.py, buffers.py)
    stream.py      one call's bytes in both directions, under flow control (output.py)
    guard.py       a call's access check, span, log line and status
    calls.py       a call's messages, and their charges
"""
