"""Size limits for decoded samples. Each is checked from a header, before the memory is allocated."""

from workflow.trial.errors import SampleError

MIB = 2**20
MAX_SAMPLE_BYTES = 256 * MIB
"""For the arrays of one sample, or one decoded sound."""
MAX_TOTAL_BYTES = 4096 * MIB
"""For the arrays of all samples of a model, which are written to the scratch directory."""
MAX_PREPROCESSED_BYTES = 1024 * MIB
"""For all images or sounds of a model after preprocessing, which are in memory together."""
MAX_PREPROCESSOR_MEMORY_BYTES = 1536 * MIB
"""What decoding and preprocessing one file may allocate."""
MAX_DECODED_PIXELS = 64_000_000
MAX_RESIZED_PIXELS = 16_000_000
MAX_LINE_CHARACTERS = 2**20
"""The rest of a longer line of text is skipped."""


def check_byte_count(description: str, byte_count: int, max_bytes: int = MAX_SAMPLE_BYTES) -> None:
    if byte_count > max_bytes:
        sizes = f"{-(-byte_count // MIB):,} MiB, over the limit of {max_bytes // MIB:,} MiB"
        raise SampleError(f"{description} would take {sizes}")
