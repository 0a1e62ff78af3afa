"""What one recovery sends through the store, for an attempt of 100 collectives on one group.

python -m benchmarks.traffic
"""

from benchmarks.tables import print_table
from tests.distributed.traffic import recovery_traffic

print_table([{"ranks": ranks, **recovery_traffic(ranks, collectives=100)} for ranks in (10, 100, 1000)])
