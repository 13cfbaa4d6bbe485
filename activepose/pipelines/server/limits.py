"""The limits on a request. docs/server.md states them."""

DEFAULT_QUEUE_LENGTH = 8
MAX_BODY_BYTES = 100_000_000
MAX_BUFFERED_BYTES = 4 * MAX_BODY_BYTES  # The bodies of all unanswered requests together.
MAX_TEXT_FILE_BYTES = 1_000_000  # A camera, pose or hand-eye file.
MAX_IMAGE_COUNT = 16
MAX_REQUEST_PIXELS = 50_000_000  # The decoded size of a request's images together.
HEADER_TIMEOUT_SECONDS = 10.0
BODY_TIMEOUT_SECONDS = 60.0
DRAIN_TIMEOUT_SECONDS = 5.0  # How long the rest of a refused body is read and discarded.
