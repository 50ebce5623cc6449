import os

import pytest

from moedoctor.probes.machine.distribution import find_distribution


@pytest.mark.parametrize("order", [("1.0", "2.0"), ("2.0", "1.0")])
def test_of_two_records_the_one_installed_last_holds(order, write):
    for time, version in enumerate(order, start=1):
        write(f"ext-{version}.dist-info/METADATA", f"Name: ext\nVersion: {version}\n")
        record = write(f"ext-{version}.dist-info/RECORD", "ext/__init__.py,,\n")
        os.utime(record.parent, (time, time))
    assert find_distribution(write("ext/__init__.py", "").parent).version == order[-1]
