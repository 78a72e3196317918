"""The display of a run's progress, as `nrsim status` prints it."""

from collections.abc import Iterator

from nrsim.base.errors import format_list
from nrsim.base.text import sanitize_label
from nrsim.reporting.display import Displayable
from nrsim.reporting.table import DisplayTable, TableCell, TableColumn
from nrsim.store.status import RunStatus

# The `ScenarioStatus` attribute under each heading.
_COUNT_ATTRIBUTES = {"done": "done", "requested": "requested", "failed estimates": "failed"}


class DisplayableRunStatus(Displayable, RunStatus):
    """A `RunStatus` that displays as a table of scenarios, followed by problems and drivers."""

    def iter_display_parts(self) -> Iterator[str | DisplayTable]:
        yield sanitize_label(f"{self.title}, on {self.population}", None)
        name_cells = [TableCell(sanitize_label(scenario.name)) for scenario in self.scenarios]
        columns = [TableColumn("scenario", name_cells, is_text=True)]
        for heading, attribute in _COUNT_ATTRIBUTES.items():
            cells = [TableCell(f"{getattr(scenario, attribute):,}") for scenario in self.scenarios]
            columns.append(TableColumn(heading, cells))
        yield DisplayTable(columns)
        yield "\n".join(sanitize_label(line, None) for line in self._iter_status_lines())

    def _iter_status_lines(self) -> Iterator[str]:
        """Yield unsanitized lines on failures, damaged files, drivers and stalled batches."""
        for scenario in self.scenarios:
            if scenario.failed:
                yield f"First failure in {scenario.name}: {scenario.first_error}"
        if self.damaged:
            paths = format_list((path.relative_to(self.path) for path in self.damaged), 3)
            yield f"Damaged, and recomputed by the next run: {paths}"
        for driver in self.drivers:
            dashboard = f" Its dashboard is {driver.dashboard} there." if driver.dashboard else ""
            yield f"Running: the driver is {driver}.{dashboard}"
        if self.overdue:
            yield f"Overdue: {format_list(self.overdue, 4)}."
        if self.running:
            return
        if self.finished:
            yield "Finished; no driver is alive."
            return
        # A method that was added with fewer replications catches up only with this `--reps`.
        requested_count = max(
            (scenario.requested for scenario in self.scenarios if scenario.missing), default=0
        )
        option = f", with --reps {requested_count}" if requested_count else ""
        yield f"Unfinished, and no driver is alive. To resume, run the study again{option}."
