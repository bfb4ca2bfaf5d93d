"""Reads text files as people save them: with any line ending, a byte-order mark, or in UTF-16."""

import io
import json

from launch_safe.protocol.exit_codes import LaunchError


def read(path: str, what: str, limit: int, errors: str = "replace") -> str:
    """Return the text of a file of at most `limit` bytes. `what` names the file in messages."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise LaunchError(
                f"{what} {path} is over the limit of {limit // 1000:,} kB. Check that it is the "
                "right file."
            )
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except OSError as error:
        raise LaunchError(f"cannot read {what} {path}: {error.strerror}.") from error
    except UnicodeError:
        raise LaunchError(f"{what} {path}: this is not text. Save it as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LaunchError(f"{what} {path}, line {line}: this is not text. Save it as UTF-8.")
    return text
