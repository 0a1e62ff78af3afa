import numpy
import pytest

from autobatch import InvalidArgumentError
from autobatch.units import parse_memory_limit


@pytest.mark.parametrize(
    ("written", "nbytes"),
    [
        ("10GB", 10**10),
        ("10 GiB", 10 * 2**30),
        (" 10\N{NO-BREAK SPACE}gib\n", 10 * 2**30),
        ("10g", 10 * 2**30),
        ("10Gi", 10 * 2**30),
        ("1.5G", 3 * 2**29),
        ("512mb", 512 * 10**6),
        ("80%", 800_000),
        ("80 %", 800_000),
        (0.8, 800_000),
        ("0.8", 800_000),
        (1.0, 10**6),
        (10e9, 10**10),
        ("10e9", 10**10),
        ("1_000_000", 10**6),
        (numpy.int64(4096), 4096),
    ],
)
def test_reads_limits_as_people_type_them(written, nbytes):
    assert parse_memory_limit(written).in_bytes(10**6) == nbytes


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (10, "no unit"),
        ("10", "no unit"),
        (1, "no unit"),
        (1.5, "no unit"),
        ("1,5GB", "comma"),
        ("10 gigs", "unknown unit"),
        ("120%", "between"),
        ("-1GB", "positive"),
        ("0GB", "positive"),
        (0, "positive"),
        (float("nan"), "finite"),
        (float("inf"), "finite"),
        (True, "bool"),
        ([10], "list"),
    ],
)
def test_names_what_is_wrong_with_a_limit(written, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        parse_memory_limit(written)
