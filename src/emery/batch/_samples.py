"""Take samples of a data set's rows, as feeds."""

from typing import NamedTuple

import numpy as np

from emery.base.errors import Error
from emery.batch._cells import Failures
from emery.batch._job import Job


class SampledRows(NamedTuple):
    """Feeds, and the identity and error of each chosen row that gives none."""

    feeds: list[dict[str, np.ndarray]]
    failures: list[tuple[dict[str, object], Error]]


def take_samples(job: Job, count: int) -> SampledRows:
    """Take up to `count` rows from all over the data, which may be sorted by class.

    The job's batch size should be 1, since the rows of a batch make one feed.
    """
    total, dataset = sum(job.dataset.lengths), job.dataset
    chosen = np.sort(np.random.default_rng(0).choice(total, min(count, total), replace=False))
    samples, start = SampledRows([], []), 0
    for span in dataset.spans(job.part_rows):
        low, high = np.searchsorted(chosen, [start, start + span.end - span.start])
        if low < high:
            table, rows = job.read(span).table, chosen[low:high] - start
            table = table.take(rows[rows < len(table)])  # Empty rows are not there.
            failures: Failures = {}
            for chunk in job.chunks(table):
                samples.feeds.extend(map(job.runner.feeds_of, job.runner.batches(chunk, failures)))
            identities = table.select(dataset.source_columns).to_pylist()
            samples.failures.extend((identities[row], failures[row]) for row in sorted(failures))
        start += span.end - span.start
    return samples
