import csv
import io
import json

import pytest

from graphlog.format.schema import field_types
from support import cli, named


def rows(sql, *logs):
    done = cli("query", "--json", sql, *logs)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_text_stays_text_in_each_format(own_events):
    sql, text = (
        """SELECT "it's" AS t, 1 AS n FROM events WHERE "it's" IS NOT NULL""",
        '\x1b[31m,\n"中"',
    )
    assert rows(sql, own_events) == [{"t": text, "n": 1}]
    assert list(csv.reader(io.StringIO(cli("query", "--csv", sql, own_events).stdout))) == [
        ["t", "n"],
        [text, "1"],
    ]
    assert cli("query", sql, own_events).stdout.splitlines() == [
        "t                n",
        "---------------  -",
        r'\x1b[31m,\n"中"  1',
    ]


def test_json_output_is_valid_for_any_type(demo):
    sql = (
        "SELECT 'nan'::DOUBLE AS x, 2 AS x, to_timestamp(0) AS at_, {'a': [1]} AS s, "
        "9007199254740993 AS big; -- end"
    )
    done = cli("query", "--json", sql, demo / "graphlog-runs")
    [row] = json.loads(done.stdout, parse_constant=pytest.fail)
    assert row.pop("at_").startswith(("1970-01-01", "1969-12-31"))
    assert row == {"x": "NaN", "x_": 2, "s": {"a": [1]}, "big": 9007199254740993}


def test_a_wide_table_says_which_columns_it_hides(demo, events):
    done = cli("query", "FROM events WHERE event = 'copy.started'", demo / "graphlog-runs")
    [line] = named(events, "copy.started")
    assert set(done.stdout.splitlines()[0].split()) == set(line)
    assert f"left out {len(field_types()) - len(line)} columns" in done.stderr


def test_csv_has_no_live_formula_and_no_split_row(demo_log):
    sql = """SELECT '=1+1' AS "@a", '-2+3' AS b, -2 AS c, '-1.5e3' AS d, 'x' || chr(13) || 'y' AS e, ' =1' AS f"""
    text = cli("query", "--csv", sql, demo_log).stdout
    assert text == "'@a,b,c,d,e,f\n'=1+1,'-2+3,-2,-1.5e3,\"x\ry\",' =1\n"
