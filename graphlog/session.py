"""The life of recording in a process: starting, attaching to torch, forking and exiting."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphlog import registry
from graphlog import settings as configuration
from graphlog.recording import dispatcher, run_checks
from graphlog.recording.exporter import find_exporters
from graphlog.recording.recorder import Recording
from graphlog.runtime import import_hook, launchers, signals, torchrun
from graphlog.runtime.run_folder import point_latest_at_new_run
from graphlog.runtime.stderr import describe, did_you_mean, say, warn, write_stderr
from graphlog.settings import Settings


@dataclass
class _Session:
    lock: threading.RLock = field(default_factory=threading.RLock)
    settings: Settings = field(default_factory=Settings)
    # The one that the environment or enable() started, and not a capture().
    recording: Recording | None = None
    run_began_here: bool = False  # and not in a parent process
    has_recorded: bool = False
    environment_was_read: bool = False
    torch_is_ready: bool = False
    repairing_blocks: int = 0  # the `with repairing():` blocks that are open
    fresh_blocks: int = 0


_session = _Session()


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    settings, problems = configuration.load(arguments, environ)
    for problem in problems:
        warn(problem)
    return settings


def warn_of_unknown_artifacts(settings: Settings, *, sure: bool) -> None:
    """While the user's code may still register artifacts, we are not `sure`, and warn only of
    likely typos.
    """
    for name in registry.unknown(settings.artifacts):
        hint = did_you_mean(name, registry.artifacts, cutoff=0.5 if sure else 0.85)
        if hint or sure:
            warn(
                f"unknown artifact {name!r}.{hint or ' GRAPHLOG=help lists them.'}",
                key=f"artifact {name}",
            )


def start_from_environment() -> None:
    with _session.lock:
        if not _session.environment_was_read:
            _session.environment_was_read = True
            start(load_settings({}, os.environ))


def start(settings: Settings) -> None:
    with _session.lock:
        stop(quietly=True)
        _session.environment_was_read = True
        _session.settings = settings
        if set(settings.artifacts) - {"help"}:
            _session.recording = _new_recording(settings)
            dispatcher.add(_session.recording)
            warn_of_unknown_artifacts(settings, sure=False)
        sync_probes()


def _new_recording(settings: Settings) -> Recording:
    run, _session.run_began_here = (
        (settings.run, False) if settings.run else launchers.shared_run_id()
    )
    recording = Recording(settings, run, find_exporters(settings.export))
    recording.runs_folder = launchers.shared_dir(run, settings.dir)
    recording.before_open, recording.on_open = _decide_run_and_rank, _stop_when_a_worker_ends
    if "json" in settings.export and (settings.run or _session.run_began_here):
        point_latest_at_new_run(recording.folder)
    return recording


def _decide_run_and_rank(recording: Recording) -> bool:
    """Returns whether this rank records.

    It is called at the first event, because a worker may get its variables and its process group
    after it has imported torch.
    """
    if not recording.settings.records_rank(launchers.rank()):
        _session.run_began_here = False
        if recording in dispatcher.recordings:
            dispatcher.remove(recording)
        sync_probes()
        return False
    if not recording.settings.run:
        run_checks.warn_if_ranks_may_be_apart(recording.settings, _session.run_began_here)
        if launched := launchers.launched_run_id():
            recording.run = launched
            if (
                _session.run_began_here
                and not _session.has_recorded
                and "json" in recording.settings.export
            ):
                run_checks.warn_if_the_id_misleads(recording.folder)
    _session.has_recorded = True
    return True


def stop(*, quietly: bool = False) -> None:
    with _session.lock:
        read_graphs_again()
        recording, settings = _session.recording, _session.settings
        _session.recording, _session.settings = None, Settings()
        if recording and recording in dispatcher.recordings:
            dispatcher.remove(recording)
        sync_probes()
    # Printed at the end, so that the list has the user's own artifacts.
    if "help" in settings.artifacts:
        with signals.suppress(Exception):
            write_stderr(registry.help_text())
    if recording:
        _close(recording, quietly)


def _close(recording: Recording, quietly: bool) -> None:
    # Then it is the workers that register artifacts and record events.
    is_agent = torchrun.is_agent()
    warn_of_unknown_artifacts(recording.settings, sure=not is_agent)
    recording.close()
    if _session.run_began_here:
        launchers.forget_run()
    if recording.counts:
        say(_closing_line(recording))
    elif (
        _session.run_began_here
        and not quietly
        and not os.path.exists(recording.folder)
        and not is_agent
    ):
        rank = launchers.launcher_rank()
        if rank is not None and not recording.settings.records_rank(rank):
            return
        which = "" if rank is None else f" on rank {rank}"
        say(f"0 events: nothing was recorded{which}, so no log was written")


def _closing_line(recording: Recording) -> str:
    total = sum(recording.counts.values())
    outcomes = {runner.name: runner.outcome for runner in recording.runners if runner.outcome}
    written = [
        f"{total - r.dropped:,} events written to {r.destination}"
        for r in recording.runners
        if not r.outcome
    ]
    dropped = [
        f"{count:,} dropped by {by}"
        for by, count in recording.dropped_by.items()
        if by not in outcomes
    ]
    return "; ".join([*written, *dropped, *outcomes.values()])


def add(recording: Recording) -> None:
    with _session.lock:
        dispatcher.add(recording)
        sync_probes()


def remove(recording: Recording) -> None:
    with _session.lock:
        try:
            read_graphs_again()
        finally:
            dispatcher.remove(recording)
            sync_probes()
    recording.close()


def read_graphs_again() -> None:
    """A graph may have been changed since it was traced, and the log must have what it ends up
    with.
    """
    if table := sys.modules.get("graphlog.probes.table"):
        table.read_graphs_again()


def request_repair(change: int) -> None:
    with _session.lock:
        if change < 0:
            read_graphs_again()
        _session.repairing_blocks += change
        sync_probes()


@contextmanager
def bypassing_caches() -> Iterator[None]:
    """As GRAPHLOG_FRESH=1, for the length of a block."""
    with _session.lock:
        _session.fresh_blocks += 1
        sync_probes()
    try:
        yield
    finally:
        with _session.lock:
            _session.fresh_blocks -= 1
            sync_probes()


def is_repairing() -> bool:
    return _session.settings.repair or _session.repairing_blocks > 0


def torch_is_ready() -> None:
    """Called from within `import torch`, once the parts that the probes need exist."""
    _session.torch_is_ready = True
    sync_probes()


def sync_probes() -> None:
    """Attaches the probes that are wanted now and detaches the rest."""
    is_fresh = _session.settings.fresh or _session.fresh_blocks > 0
    switches = {"repair": is_repairing(), "bypass caches": is_fresh}
    wanted = {*dispatcher.enabled, *(word for word, is_on in switches.items() if is_on)}
    if not wanted:
        import_hook.cancel("torch", torch_is_ready)
        if "graphlog.probes.table" not in sys.modules:
            return import_hook.withdraw()
    # torch would call `autoload` by itself, but the user can turn that off.
    elif "torch" not in sys.modules:
        return import_hook.when_imported("torch", torch_is_ready)
    elif not _session.torch_is_ready and import_hook.is_loading("torch"):
        return
    try:
        from graphlog import probes

        with _session.lock:
            probes.sync(wanted)
    except Exception as error:
        signals.reraise_if_interrupt(error)
        dispatcher.report_fault(
            "probes", f"could not attach to torch, so its work is not recorded: {describe(error)}"
        )
        if configuration.is_debugging():
            raise
    if not wanted:
        import_hook.withdraw()


def _stop_when_a_worker_ends() -> None:
    """A forked multiprocessing worker leaves through os._exit, which skips atexit but runs these
    finalizers.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, stop, exitpriority=-100)


def _after_fork() -> None:
    _session.lock, _session.run_began_here = threading.RLock(), False
    for recording in dispatcher.recordings:
        recording.reset()


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
