"""We wait for PyTorch's modules with a finder in `sys.meta_path`, a list that others use too."""

import pytest

from support import named, read_log, script, warnings_in

COMPILE = (
    'torch.compile(torch.nn.Sequential(torch.nn.Tanh()), backend="aot_eager")(torch.ones(2, '
    "requires_grad=True))"
)


@pytest.mark.parametrize("offset", [0, 1], ids=["before_ours", "after_ours"])
def test_a_hook_that_asks_all_other_finders_runs_once_beside_ours(tmp_path, offset):
    source = f"""
        import sys, torch

        class Hook:
            found = 0

            def find_spec(self, name, path=None, target=None):
                if name == "torch._dynamo.output_graph":
                    Hook.found += 1
                    others = (finder for finder in sys.meta_path if finder is not self)
                    return next(filter(None, (finder.find_spec(name, path, target) for finder in others)))

        ours = [type(finder).__module__ for finder in sys.meta_path].index("graphlog.runtime.import_hook")
        sys.meta_path.insert(ours + {offset}, Hook())
        {COMPILE}
        print(Hook.found)
    """
    done = script(tmp_path, source, GRAPHLOG="annotation")
    assert (done.returncode, done.stdout, warnings_in(done.stderr)) == (0, "1\n", [])
    assert named(read_log(tmp_path), "node.created", purpose="dynamo", module_class="Tanh")


def test_hooks_at_the_ends_are_popped_as_usual_and_the_list_is_left_as_it_was(tmp_path):
    source = """
        from sys import meta_path
        import sys

        class Hook:
            def find_spec(self, name, path=None, target=None):
                return None

        before = meta_path[:]
        meta_path.insert(0, first := Hook()), meta_path.append(last := Hook())
        import torch, graphlog
        assert len(meta_path) == len(before) + 3
        assert (meta_path.pop(0), meta_path.pop()) == (first, last)
        graphlog.disable()
        assert sys.meta_path is meta_path == before
    """
    done = script(tmp_path, source, GRAPHLOG="annotation")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("installed", "start"), [("before", "torch"), ("before", "torch."), ("after", "torch")]
)
def test_a_hook_that_loads_torch_by_itself(tmp_path, installed, start):
    """As that of an editable install does.

    If it comes after us, we notice at the first graph, and say so.
    """
    source = f"""
        import sys
        from importlib.machinery import PathFinder

        class Hook:
            def find_spec(self, name, path=None, target=None):
                return PathFinder.find_spec(name, path) if name.startswith({start!r}) else None

        {"import torch" if installed == "after" else ""}
        sys.meta_path.insert(0, Hook())
        import torch
        {COMPILE}
    """
    done = script(tmp_path, source, GRAPHLOG="annotation")
    assert done.returncode == 0, done.stderr
    events, warnings = read_log(tmp_path), warnings_in(done.stderr)
    assert named(events, "meta.copied", target="aten.tanh_backward.default")
    assert ["another import hook" in warning for warning in warnings] == [True] * (
        installed == "after"
    )
    assert len(named(events, "probe.failed")) == len(warnings)
