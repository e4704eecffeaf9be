"""Programs that log through an artifact of their own.

They need no torch, which keeps them quick.
"""

import textwrap

from support import warnings_in

LOGGER = """
    import os, sys, graphlog
    graphlog.register_artifact("mine", "My own artifact")
    log = graphlog.get_artifact_logger(__name__, "mine")
"""
BUSY = LOGGER + "    for i in range(500): log.info('tick', i=i)\n    print('done')\n"


def survives(done):
    """The job's output and exit status are its own, and it was warned once. Returns the warning."""
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    (warning,) = warnings_in(done.stderr)
    return warning


def install_exporter(folder, body, name="theirs"):
    """Makes a third party's exporter, whose class has this body, available to a script in
    `folder`.
    """
    (folder / f"{name}.py").write_text(
        "class Exporter:\n" + textwrap.indent(textwrap.dedent(body), "    ")
    )
    (metadata := folder / f"{name}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[graphlog.exporters]\n{name} = {name}:Exporter\n")
