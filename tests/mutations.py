"""Damage for a sample that is otherwise right."""

from hypothesis import strategies as st

_PIECES = st.binary(max_size=4) | st.sampled_from(
    [*(bytes([byte]) for byte in b"\"'[]{},:=#$\\\n \0\xff"), b"/*", b"null", b"1e999", b"\\ud800"]
)
MUTATIONS = st.lists(
    st.tuples(
        st.integers(0, 400) | st.integers(0, 2000), st.sampled_from([0, 1, None, 10**6]), _PIECES
    ),
    min_size=1,
    max_size=4,
)


def mutate(data, mutations):
    """Insert, overwrite or cut off at each position."""
    for position, length, piece in mutations:
        at = position % (len(data) + 1)
        data = data[:at] + piece + data[at + (len(piece) if length is None else length) :]
    return data
