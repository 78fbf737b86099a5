"""Two faults of httpcore 1.0. It has no public way round either, so this reads its pools' own lists."""

from typing import Any


async def free_lost_slots(client: Any, request: Any) -> None:
    """Forget a request that has ended, and close each busy connection that belongs to no request.

    httpcore keeps for ever one whose request was cancelled between two steps, until the pool has none left.
    """
    pool: Any = getattr(client._transport_for_url(request.url), "_pool", None)
    if type(pool).__module__ != "httpcore":  # httpcore2 does not lose slots.
        return
    trace = request.extensions["trace"]
    pool._requests[:] = [item for item in pool._requests if item.request.extensions.get("trace") is not trace]
    owned = {item.connection for item in pool._requests}
    lost = [c for c in pool.connections if not (c in owned or c.is_idle() or c.is_closed())]
    for connection in lost:
        pool._connections.remove(connection)
    await pool._close_connections(lost + pool._assign_requests_to_connections())


def holds_stray_bytes(transport: Any) -> bool:
    """Whether more than the reply was read. httpcore would give that to the next request as its reply."""
    for connection in transport._pool.connections:
        while connection is not None:  # A proxy's connection wraps another.
            if (state := getattr(connection, "_h11_state", None)) is not None and state.trailing_data[0]:
                return True
            connection = getattr(connection, "_connection", None)
    return False
