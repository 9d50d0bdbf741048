"""The JIT kernel that unpacks genotype calls, sixteen from each 32-bit word."""

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.backends.jit.language import Lanes, View, loop, select, splat
from eigenaxis.backends.jit.loader import kernel

_SHIFTS = np.arange(0, 32, 2, dtype=np.uint32)


def unpack_calls_jit(packed: Array, fill_values: Array) -> Array:
    """Implement `eigenaxis.methods.genotypes.packed.unpack_calls` in one pass."""
    out = np.empty((len(packed), 4 * packed.shape[1]))
    _unpack_kernel(packed.view("<u4"), fill_values, _SHIFTS, out)
    return out


@kernel
def _unpack_kernel(words: View, fill_values: View, shifts: View, out: View) -> None:
    bit_offsets = shifts[Lanes(0, 16)]
    for variant in loop(0, words.shape[0]):
        fill_vector = splat(fill_values[variant], np.float64, 16)
        for word in loop(0, words.shape[1]):
            codes = (splat(words[variant, word], np.uint32, 16) >> bit_offsets) & 3
            # In a non-missing code, each set bit is one copy of the other allele.
            dosages = (2 - codes + (codes >> 1)).view(np.int32).astype(np.float64)
            out[variant, Lanes(16 * word, 16)] = select(codes == 1, fill_vector, dosages)
