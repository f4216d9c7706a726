"""What the server puts up with, and for how long."""

from dataclasses import dataclass

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Limits:
    queue: int = 64  # requests that may wait for a stream
    spare_connections: int = 256  # beyond one for each stream and each place in the queue
    head_bytes: int = 64 * KIB
    body_bytes: int = 16 * MIB
    image_body_bytes: int = 64 * MIB  # in its place, if the model takes images
    all_bodies_bytes: int = 1024 * MIB  # of the requests that are open at one time
    bulk_bytes: int = 256 * KIB  # beyond which a query waits for the large ones before it
    echoed_tokens: int = 2**21  # of prompts in one answer, with the alternatives to each
    request_s: float = 10  # to send a request, from its first byte
    body_bytes_per_s: int = 32 * KIB  # each of which earns a second more
    idle_s: float = 75  # longer than clients keep a pooled connection, so that they are the ones to close it
    unread_s: float = 60  # in which a client takes nothing of an answer that waits for it
    keep_alive_s: float = 10
    drain_s: float = 25  # within the 30 s that Kubernetes allows
