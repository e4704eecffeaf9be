from support import cli


def test_an_unknown_name_suggests_the_nearest(demo_log):
    done = cli("why", "adddmm", demo_log)
    assert (done.returncode, "Did you mean 'addmm'?" in done.stderr) == (2, True)
