"""Bad input ends an example with one line, not a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, NotImplementedError) as error:
        message = " ".join(line.strip() for line in str(error).splitlines())
        message = message.replace("share_gpu=True", "--share-gpu").replace("device_type=", "--device ")
        # One write, so that the ranks' lines do not run into each other.
        sys.stderr.write(f"error: {message}\n")
        sys.exit(1)
