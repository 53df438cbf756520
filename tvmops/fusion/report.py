"""What `tvmops.explain` says of a compiled model."""

import io
from dataclasses import dataclass

from tvmops.runtime.policy import Explanation


@dataclass(frozen=True, kw_only=True)
class FusionExplanation(Explanation):
    workload: str
    operators: tuple[str, ...]  # the framework's, that the kernel replaces
    count: int  # of such places in the model's graphs


class Report(list[FusionExplanation]):
    """It prints as a table."""

    def __str__(self) -> str:
        from tvmops.display import new_table, show, spell_speedup  # rich is slow to import

        table, text = new_table(["workload", "path", "why"], ["count", "speed-up"]), io.StringIO()
        for each in self:
            numbers = str(each.count), spell_speedup(each.speedup)
            table.add_row(each.workload, each.path, each.reason, *numbers)
        show(table if self else "No graph of this model has anything to fuse, so far.", file=text)
        return text.getvalue().rstrip()
