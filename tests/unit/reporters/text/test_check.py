import json

from support import cli


def test_one_bug_in_many_layers_reads_as_one_finding(demo_log):
    text = cli("check", demo_log).stdout
    assert text.count("error[") == 1
    assert "| q[..., :8] = q[..., :8] * angle.cos()" in text
    assert "layers.*.rope (4 modules)" in text
    found = json.loads(cli("check", demo_log, "--json").stdout)["findings"]
    assert len({(f["graph"], f["node"]) for f in found}) == len(found) > 9


def test_a_users_text_cannot_drive_the_terminal(demo_log, tmp_path):
    hostile = tmp_path / "hostile.jsonl"
    hostile.write_text(
        demo_log.read_text().replace("layers", "\\u001b[2J").replace("angle", "\\u009b\\r")
    )
    for command in (["check"], ["why", "clone"], ["summary"]):
        assert not set(cli(*command, hostile).stdout) & set("\x1b\x9b\r")
