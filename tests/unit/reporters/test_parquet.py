import json

import duckdb

from support import cli


def test_parquet_gives_back_every_field_of_every_event(tmp_path, own_events):
    path = tmp_path / "it's out"
    assert cli("export", "--to", "parquet", own_events, "-o", path).returncode == 0
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        texts = connection.execute(
            "SELECT to_json(t) FROM read_parquet(?) t", [str(path)]
        ).fetchall()
    back = [
        {name: value for name, value in json.loads(text).items() if value is not None}
        for (text,) in texts
    ]
    for row in back:
        row.update(row.pop("extra", {}))
    assert back == [json.loads(line) for line in own_events.read_text().splitlines()]
