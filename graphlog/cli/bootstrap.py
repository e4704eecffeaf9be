"""Starts recording and then the program, for `graphlog run` when torch's own hook is turned off."""

import os
import runpy
import sys

from graphlog.autoload import start_if_asked

if __name__ == "__main__":
    start_if_asked()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
