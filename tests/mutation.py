"""Seeded mutation testing of file readers."""

import random
from collections import Counter

from numpy.testing import assert_equal

import eigenaxis as ea

# Random bytes are nearly always invalid text. These give near misses, such as "2.5.7".
_SYNTAX_BYTES = b"0123456789.-+e, \t\r\n\0"


def generate_mutations(content, seed=0, count=200):
    """Yield ``(description, mutated_content)`` for ``count`` random edits and three fixed ones.

    Half of the edits are near the start of ``content``, where formats declare their sizes.
    """
    yield "remove all bytes", b""
    yield "remove the last byte", content[:-1]
    yield "append a second copy", content * 2
    rng = random.Random(seed)
    for _ in range(count):
        offset = rng.randrange(rng.choice([min(len(content), 128), len(content)]))
        byte = bytes([rng.choice(rng.choice([_SYNTAX_BYTES, range(256)]))])
        line_start = content.rfind(b"\n", 0, offset) + 1
        line_end = content.find(b"\n", offset) + 1 or len(content)
        edits = {
            "truncate": (offset, len(content), b""),
            "append": (len(content), len(content), byte * rng.randint(1, 16)),
            "insert": (offset, offset, byte),
            "replace": (offset, offset + 1, byte),
            "flip a bit": (offset, offset + 1, bytes([content[offset] ^ 1 << rng.randrange(8)])),
            "delete": (offset, offset + rng.choice([1, 1, 2, 8]), b""),
            "delete a line": (line_start, line_end, b""),
            "duplicate a line": (line_start, line_start, content[line_start:line_end]),
        }
        name, (start, end, replacement) = rng.choice(list(edits.items()))
        description = f"{name}: bytes {start}:{end} -> {replacement[:40]!r}"
        yield description, content[:start] + replacement + content[end:]


def assert_no_silent_misread(path, read, read_reference=None, seed=0, count=200):
    """Mutate the file at ``path``, and check the outcome of ``read()`` for each mutation.

    ``read`` must raise an `EigenaxisError` or return its result for the original file.

    Some mutations, such as a changed digit, produce another valid file, which no reader can
    detect. For those, ``read`` may also return the result of ``read_reference()``: a strict,
    independent parser that raises `ValueError` on an invalid file. Omit it for a file with a
    checksum. Results are arrays, or lists, tuples and dicts of them, and are compared exactly.
    """
    content, original = path.read_bytes(), read()
    if read_reference:
        assert_equal(original, read_reference())
    outcomes = Counter()
    for description, mutated in generate_mutations(content, seed, count):
        path.write_bytes(mutated)
        try:
            outcomes[_classify_outcome(read, original, read_reference)] += 1
        except Exception as error:
            error.add_note(f"Mutation of {path.name} with seed {seed}: {description}")
            raise
    path.write_bytes(content)
    assert outcomes["error"], f"No mutation of {path.name} raised an error: {outcomes}"


def _classify_outcome(read, original, read_reference):
    try:
        result = read()
    except ea.EigenaxisError:
        return "error"
    try:
        assert_equal(result, original)
    except AssertionError:
        if not read_reference:
            raise
        assert_equal(result, read_reference())
        return "another valid file"
    return "original result"
