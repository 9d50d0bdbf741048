"""PLINK files, timed end to end: against plink2, and at four times the memory limit."""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import Benchmark, SkipBenchmark, make_process_timer, register_case

COMPONENT_COUNT = 10

FIT_SCRIPT = """
import sys
import eigenaxis as ea
from eigenaxis.methods.genotypes import write_plink
write_plink(ea.fit(sys.argv[1], int(sys.argv[2])), sys.argv[1], sys.argv[3])
"""

MEMORY_LIMIT = 400_000_000

LIMITED_SCRIPT = (
    f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT}, {MEMORY_LIMIT}))"
    + FIT_SCRIPT
)


def write_genotypes(
    sample_count: int,
    variant_count: int,
    population_count: int,
    path: Path,
    missing_rate: float = 0.005,
) -> None:
    """Write calls of populations whose allele frequencies have drifted apart, with Fst = 0.01."""
    rng = np.random.default_rng(0)
    populations = rng.integers(population_count, size=4 * -(-sample_count // 4))
    with open(path, "wb") as file:
        file.write(b"\x6c\x1b\x01")
        for start in range(0, variant_count, 500):
            ancestral_frequencies = rng.uniform(0.02, 0.5, (min(500, variant_count - start), 1))
            frequencies = rng.beta(
                99 * ancestral_frequencies,
                99 * (1 - ancestral_frequencies),
                (len(ancestral_frequencies), population_count),
            )
            limits = (frequencies * 65535).astype(np.uint16)[:, populations]
            first_allele, second_allele, missing_draws = rng.integers(
                65536, size=(3, *limits.shape), dtype=np.uint16
            )
            codes = np.array([3, 2, 0], np.uint8)[
                (first_allele < limits).view(np.uint8) + (second_allele < limits)
            ]
            codes[missing_draws < missing_rate * 65536] = 1
            codes[:, sample_count:] = 0
            file.write(sum(codes[:, index::4] << 2 * index for index in range(4)).tobytes())


def ensure_plink_files(sample_count: int, variant_count: int, population_count: int) -> Path:
    stem = f"genotypes-{sample_count}-{variant_count}-{population_count}"
    fam_lines = (f"group sample{index} 0 0 0 -9\n" for index in range(sample_count))
    bim_lines = (
        f"{1 + 22 * index // variant_count} rs{index} 0 {index + 1} A G\n"
        for index in range(variant_count)
    )
    data.ensure_cached_file(f"{stem}.fam", lambda path: path.write_text("".join(fam_lines)))
    data.ensure_cached_file(f"{stem}.bim", lambda path: path.write_text("".join(bim_lines)))
    return data.ensure_cached_file(
        f"{stem}.bed", partial(write_genotypes, sample_count, variant_count, population_count)
    )


@register_case
def plink() -> Benchmark:
    """Four populations, so that seven of the components lie in the flat part of the spectrum."""
    if not shutil.which("plink2"):
        raise SkipBenchmark("install Debian's plink2 and libopenblas0-pthread")
    path, output_prefix = (
        ensure_plink_files(4000, 60_000, 4),
        data.get_cache_directory() / "genotypes",
    )
    arguments = (
        "--bfile",
        path.with_suffix(""),
        "--pca",
        COMPONENT_COUNT,
        "meanimpute",
        "--out",
        f"{output_prefix}-plink2",
    )
    return Benchmark(
        f"4000×60000 genotypes, 0.5% missing, {COMPONENT_COUNT}, whole process",
        make_process_timer(sys.executable, "-c", FIT_SCRIPT, path, COMPONENT_COUNT, output_prefix),
        {"plink2": make_process_timer("plink2", *arguments)},
        target=3,
    )


@register_case
def capped() -> Benchmark:
    path = ensure_plink_files(64_000, 100_000, 12)
    return Benchmark(
        f"a {path.stat().st_size / 1e9:.1f} GB .bed file, 64000×100000, {COMPONENT_COUNT}, "
        f"under a cap of {MEMORY_LIMIT / 1e6:.0f} MB",
        make_process_timer(
            sys.executable,
            "-c",
            LIMITED_SCRIPT,
            path,
            COMPONENT_COUNT,
            data.get_cache_directory() / "genotypes",
        ),
    )
