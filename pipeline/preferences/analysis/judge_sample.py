"""How often a model judge agrees with people, from the items that a review drew at random."""

from collections import defaultdict
from statistics import fmean

from pipeline.console import Json
from pipeline.preferences.analysis import agreement
from pipeline.preferences.store.records import Record


class SampleAgreement:
    """The suspects are left out, since they would make any judge look worse than it is."""

    def __init__(self) -> None:
        self.by_judge: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, record: Record) -> None:
        if record.review != "sample" or record.is_retired:
            return
        people = agreement.tally(map(agreement.verdicts, record.by_people))
        for label in record.votes("model"):
            if same := agreement.matches(agreement.verdicts(label), people, in_tally=False):
                self.by_judge[label.annotator].append(fmean(same))

    def of(self, judge: str) -> Json | None:
        return agreement.rate(self.by_judge[judge])
