"""An HTTP client light enough to run a thousand of beside the server, timing what it sees."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

from engines import Server


@dataclass(frozen=True)
class Reply:
    status: int
    # The JSON body, or the last event of a stream.
    body: Any
    first_ms: float
    whole_ms: float


async def call(
    server: Server, path: str, body: dict[str, Any] | None = None, key: str = ""
) -> Reply:
    """One request on a new connection. `first_ms` is when the first event or the body began."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        payload = json.dumps(body) if body else ""
        # HTTP/1.0, so that the answer is not chunked and ends with the connection.
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nContent-Length: {len(payload)}"
        head += f"\r\nAuthorization: Bearer {key}" if key else ""
        writer.write(f"{head}\r\n\r\n{payload}".encode())
        status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        text = await reader.readexactly(1)
        first = time.perf_counter()
        text += await reader.read()
        end = time.perf_counter()
    finally:
        writer.close()
    last = text.strip().rsplit(b"\n\n", 1)[-1].removeprefix(b"data: ")
    return Reply(status, json.loads(last), (first - start) * 1e3, (end - start) * 1e3)
