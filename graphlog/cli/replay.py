"""`graphlog export --to otel`: sends a stored run, with the ids and times of its lines and with `check`'s findings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from graphlog import settings
from graphlog.analysis.check import Check
from graphlog.analysis.files import LogError
from graphlog.analysis.reader import Log
from graphlog.analysis.wording import plural
from graphlog.events import Event
from graphlog.notices import say, warn
from graphlog.spans import MAX_EVENTS
from graphlog_exporters.otel import transport, variables
from graphlog_exporters.otel.sender import Sender
from graphlog_exporters.otel.tree import Tree


class _Forest:
    """A tree for each process of the log."""

    def __init__(self, sender: Sender, summary: bool) -> None:
        self.trees: list[Tree] = []
        self._sender, self._summary = sender, summary
        self._current: dict[tuple[int, int, str], Tree] = {}
        self._by_graph: dict[tuple[int, int, str], Tree] = {}

    def grown_from(self, events: Iterable[Event]) -> Iterator[Event]:
        """Passes the events on, so that one reading of the log serves the check too."""
        for event in events:
            process = event["rank"], event["pid"], event["run"]
            tree = self._current.get(process)
            if tree is None or event["event"] == "run.started":  # process ids repeat across restarts
                tree = self._current[process] = Tree(self._sender.put, summary=self._summary, stored=True)
                self.trees.append(tree)
            tree.add(event)
            if "graph" in event:
                self._by_graph[event["rank"], event["pid"], event["graph"]] = tree
            yield event

    def send(self, log: Log) -> int:
        """Returns the number of findings."""
        count = 0
        findings = Check().findings(self.grown_from(log.whole_events()))
        for key, of_graph in groupby(findings, lambda found: (found["rank"], found["pid"], found["graph"])):
            tree = self._by_graph.get(key) or self.trees[-1]
            while some := list(islice(of_graph, MAX_EVENTS)):
                tree.add_findings(key[2], some)
                count += len(some)
        for tree in self.trees:
            tree.finish()
        return count


def replay(log: Log, level: str | None) -> int:
    if why := variables.switched_off():
        raise LogError(f"nothing was sent: {why}")
    loaded, problems = settings.load({"otel_level": level}, os.environ)
    for problem in problems:
        warn(problem)
    try:
        sender = Sender(transport.connect(variables.target()), patient=True)
    except variables.SettingError as error:
        raise LogError(str(error)) from None
    forest = _Forest(sender, summary=loaded.otel_level == "summary")
    try:
        findings = forest.send(log)
    except BaseException:
        sender.close(0)
        raise
    tally = sender.close(float("inf"))
    if not tally.spans:
        raise LogError("nothing was sent: the log has no events")
    if not tally.is_whole:
        raise LogError(f"{tally.describe_loss()} to {sender.destination}: {tally.cause}")
    held = f"{plural(tally.events - findings, 'event')} and {plural(findings, 'finding')}"
    say(f"sent {plural(tally.spans, 'span')} with {held if tally.events else 'counts only'} to {sender.destination}")
    if unfinished := sum(tree.unfinished for tree in forest.trees):
        say(f"closed {plural(unfinished, 'span')} that the log leaves open")
    for trace_id in dict.fromkeys(tree.trace_id for tree in forest.trees):
        say(f"trace {trace_id}")
    return 0
