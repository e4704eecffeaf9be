"""The life of recording in a process: start, attach to torch, fork, and exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Mapping

from graphlog import hub, imports, launch, registry, signals, spans, torchrun
from graphlog import settings as configuration
from graphlog.exporting import find_exporters
from graphlog.notices import describe, did_you_mean, say, warn, write_stderr
from graphlog.recording import Recording
from graphlog.settings import Settings

_lock = threading.RLock()
_main: Recording | None = None  # the one that the environment or enable() started
_settings = Settings()
_began_here = False
_environment_was_read = False
_torch_ready = False
_repair_requests = 0


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    settings, problems = configuration.load(arguments, environ)
    for problem in problems:
        warn(problem)
    return settings


def warn_of_unknown_artifacts(settings: Settings, *, sure: bool) -> None:
    """Until the user's code has had its turn to register artifacts, only a near miss is surely a typo."""
    for name in registry.unknown(settings.artifacts):
        hint = did_you_mean(name, registry.artifacts, cutoff=0.5 if sure else 0.85)
        if hint or sure:
            warn(f"unknown artifact {name!r}.{hint or ' GRAPHLOG=help lists them.'}", key=f"artifact {name}")


def start_from_environment() -> None:
    global _environment_was_read
    with _lock:
        if not _environment_was_read:
            _environment_was_read = True
            start(load_settings({}, os.environ))


def start(settings: Settings) -> None:
    global _main, _settings, _began_here, _environment_was_read
    with _lock:
        stop(quietly=True)
        _environment_was_read = True
        _settings = settings
        rank = launch.launcher_rank()
        if set(settings.artifacts) - {"help"} and (rank is None or settings.records_rank(rank)):
            run, _began_here = (settings.run, False) if settings.run else launch.shared_run_id()
            _main = Recording(settings, run, find_exporters(settings.export))
            _main.runs = launch.shared_dir(run, settings.dir)
            _main.find_run = None if settings.run else _launched_run
            _main.on_open = _stop_when_a_worker_ends
            hub.add(_main)
            warn_of_unknown_artifacts(settings, sure=False)
        sync_probes()


def _launched_run() -> str | None:
    """A worker that `elastic_launch` starts from a function gets its variables after it has imported torch."""
    if launch.is_split_by_node() and os.environ.get("LOCAL_RANK") == "0":
        warn(
            "each node records a run of its own, since a static rendezvous does not tell one launch from the next. "
            "For one run, give all nodes the same new GRAPHLOG_RUN, or use --rdzv-backend=c10d"
        )
    run = launch.launched_run_id()
    if not run and _began_here and launch.launcher_rank() == 1:
        warn("each rank records a run of its own, since the launcher is unknown. For one run, set GRAPHLOG_RUN")
    return run


def stop(*, quietly: bool = False) -> None:
    global _main, _settings
    with _lock:
        recording, settings, _main, _settings = _main, _settings, None, Settings()
        if recording:
            hub.remove(recording)
        sync_probes()
    if "help" in settings.artifacts:  # last, so that the list has the user's own artifacts
        with signals.suppress(Exception):
            write_stderr(registry.help_text())
    if recording:
        is_agent = torchrun.is_agent()  # the artifacts are registered, and the events recorded, in its workers
        warn_of_unknown_artifacts(settings, sure=not is_agent)
        recording.close()
        if _began_here:
            launch.forget_run()
        if recording.counts:
            say(_closing_line(recording))
        elif _began_here and not quietly and not os.path.exists(recording.folder) and not is_agent:
            which = "" if launch.launcher_rank() is None else f" on rank {launch.launcher_rank()}"
            say(f"0 events: nothing was recorded{which}, so no log was written")


def _closing_line(recording: Recording) -> str:
    total = sum(recording.counts.values())
    own_words = {outlet.name: outlet.outcome for outlet in recording.outlets if outlet.outcome}
    places = [f"{total - o.dropped:,} events written to {o.destination}" for o in recording.outlets if not o.outcome]
    dropped = [f"{count:,} dropped by {by}" for by, count in recording.dropped_by.items() if by not in own_words]
    return "; ".join([*places, *dropped, *own_words.values()])


def add(recording: Recording) -> None:
    with _lock:
        hub.add(recording)
        sync_probes()


def remove(recording: Recording) -> None:
    with _lock:
        hub.remove(recording)
        sync_probes()
    recording.close()


def request_repair(change: int) -> None:
    global _repair_requests
    with _lock:
        _repair_requests += change
        sync_probes()


def is_repairing() -> bool:
    return _settings.repair or _repair_requests > 0


def torch_is_ready() -> None:
    """Called from within `import torch`, once the parts that the probes need exist."""
    global _torch_ready
    _torch_ready = True
    sync_probes()


def sync_probes() -> None:
    """Attaches the probes that are wanted now and detaches the rest."""
    wanted = {*hub.enabled, *(["repair"] if is_repairing() else [])}
    if not wanted:
        imports.cancel("torch", torch_is_ready)
        if "graphlog.probes" not in sys.modules:
            return imports.withdraw()
    elif "torch" not in sys.modules:  # torch's own hook can be turned off
        return imports.when_imported("torch", torch_is_ready)
    elif not _torch_ready and imports.is_loading("torch"):
        return
    try:
        from graphlog import probes

        with _lock:
            probes.sync(wanted)
    except Exception as error:
        signals.pass_on(error)
        hub.report_fault("probes", f"could not attach to torch, so its work is not recorded: {describe(error)}")
    if not wanted:
        imports.withdraw()


def _stop_when_a_worker_ends() -> None:
    """A forked multiprocessing worker leaves through os._exit, which skips atexit but runs these finalizers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, stop, exitpriority=-100)


def _after_fork() -> None:
    global _lock, _began_here
    _lock, _began_here = threading.RLock(), False
    spans.ids.reseed()
    for recording in hub.recordings:
        recording.reset()


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
