import json

import pytest

from provisioner.errors import UsageError
from provisioner.labelling.nodes.inventory import MAX_BYTES, Inventory, parse

CLEAN = "node,physical-host,rack\nn1,h1,010\nn2,h2,no\n"
ROWS = [{"node": "n1", "physical-host": "h1", "rack": "010"}, {"node": "n2", "physical-host": "h2", "rack": "no"}]
YAML = "- node: n1\n  physical-host: h1\n  rack: 010\n- node: n2\n  physical-host: h2\n  rack: no\n"
SAME = {
    "clean": CLEAN,
    "spreadsheet": "\ufeffNodes, by rack;;\r\n;;\r\nNODE;Physical Host;Rack\r\n\r\nn1;h1;010\r\n;;\r\nn2;h2;no",
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "legacy code page": ("Räume\n" + CLEAN).encode("cp1252"),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "padded with NULs": CLEAN + "\x1a\0\0",
    "many blank lines": "\n" * 100_000 + YAML + "\r" * 100_000,
    "old Mac": CLEAN.replace("\n", "\r"),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "quoted and padded": '"node", "physical_host", "rack"\n"N1", " h1 ", "010"\nn2\u00a0,h2,no,,\n',
    "more columns": ',rack,note,node,physicalHost\n,010,"two\nlines, long",n1,h1\n,no,,n2,h2\n',
    "repeats": CLEAN + "# again\n" + CLEAN + "n1,,010\n",
    "title that names fields": "Node, rack, host overview\n,,\n" + CLEAN,
    "comment that names fields": "# node, physical-host, rack\n" + CLEAN.replace(",", ";"),
    "wrapped heading": CLEAN.replace("physical-host", '"Physical\nHost"'),
    "two tables": "node,rack\nn1,010\nn2,no\n\nphysical-host,node\nh1,n1\nh2,n2\n",
    "notes with commas": 'node,physical-host,rack,note\nn1,h1,010,"ask a, b, c, d\nor, if away, e, f"\nn2,h2,no\n',
    "semicolons, and a comma on each line": "node;physical-host;rack;room, row\nn1;h1;010;a, 1\nn2;h2;no;a, 2\n",
    "tickets first": "ticket,node,physical-host,rack\n#12,n1,h1,010\n# a remark, no row\n#13,n2,h2,no\n",
    "row commented out": CLEAN + "#n3,h3,r3\n",
    "yaml": YAML,
    "yaml from Windows": "\ufeff" + YAML.replace("\n", "\r\n").replace("node", "Node"),
    "yaml under a key": "site: x\nnodes:\n" + YAML,
    "yaml documents": "---\n" + YAML.replace("- node: n2", "---\n- node: n2") + "---\n",
    "yaml by name": "n1: {physical-host: h1, rack: 010}\nn2: {physical-host: h2, rack: no}\n",
    "yaml merges": "- &a {node: n1, physical-host: h1, rack: 010}\n- {<<: *a, node: n2, physical-host: h2, rack: no}",
    "json with tabs": "\t" + json.dumps(ROWS, indent="\t") + "\n\t\n",
    "json with an emoji": json.dumps([row | {"note": "\N{FIRE}"} for row in ROWS]),
}


def read(content, name="nodes"):
    return parse(content if isinstance(content, bytes) else content.encode(), name)


@pytest.mark.parametrize("form", SAME)
def test_every_way_to_save_it_reads_the_same(form):
    assert read(SAME[form]) == {
        "n1": {"physical-host": "h1", "rack": "010"},
        "n2": {"physical-host": "h2", "rack": "no"},
    }


def test_an_empty_cell_or_a_missing_column_says_nothing():
    assert read("node,rack\nn1,r1\nn2,\n") == read("- {node: n1, rack: r1}\n- {node: n2, rack: null}")
    assert read("node,rack\nn1,r1\nn2,\n") == {"n1": {"rack": "r1"}, "n2": {}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN + "\nn1,h9,010\n", "line 7: node n1 is listed twice.* h9 here, but h1 on line 4"),
        (CLEAN + "N2,h2,r9\n", "line 4: node N2 is listed twice: its rack"),
        (YAML + "- node: n1\n  physical-host: h9\n", "line 8: node n1 is listed twice.* on line 2"),
        (CLEAN + "n3,host 3,r\n", "line 4: the physical-host 'host 3' is not a label value"),
        (CLEAN + f"n3,h,{'r' * 64}\n", "line 4: the rack .* is not a label value"),
        ('node,note,rack\nn1,"a\nb",r1\nn2,,-\n', "line 4: the rack '-'"),
        (CLEAN + ",h3,r\n", "line 4: the node is missing"),
        (CLEAN + "n3;h3;r\n", "line 4: 'n3;h3;r' is not a node's name"),
        (CLEAN + "n3,h3,r,1\n", "line 4: it has more cells"),
        ('node,rack,note\nn1,r1,"oops\nn2,r2,\n', "line 2: a quote is not closed"),
        ("node,rack,Rack\n", "line 1: two columns are called rack"),
        ("node,host,rack\nn1,h1,r1\n", "line 1: there is a field 'host', but no physical-host"),
        ("Node,Physical host,Rack No.\nn1,h1,r1\n", "line 1: there is a field 'Rack No.', but no rack"),
        ("node,topology.kubernetes.io/physical-host,rack\n", "but no physical-host"),
        ('"node,physical-host,rack"\n"n1,h1,r1"\n', "found neither a header row"),
        ("- {node: n1, labels: {rack: r1}}\n", "line 1: no entry has the field physical-host or rack"),
        ("- node: n1\n  physcal-host: h1\n", "line 1: there is a field 'physcal-host'"),
        ("- node: n1\n  rack: r1\n  node: n2\n", "line 1: this entry has a field twice"),
        ("- node: n1\n  rack: [a, b]\n", "line 2: the rack must be one value"),
        ("- node: n1\n rack: r1\n", "line 2: .*If it is YAML: did not find expected"),
        ("- n1\n", "line 1: expected an entry"),
        ("- " * 3000, "nested deeper than the limit"),
        ("n1,h1,r1\n", "found neither a header row"),
        ("", "found neither a header row"),
        (b"PK\x03\x04", "is a workbook"),
        (b" " * (MAX_BYTES + 1), "larger than 4 MiB"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_is_named_with_its_line(content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_file_that_is_still_being_written_is_not_believed(tmp_path):
    path = tmp_path / "nodes.csv"
    path.write_text("node,rack\nn1,r5\n")
    source = Inventory(path, watched=True, sleep=lambda _: path.write_text("node,rack\nn1,r12\n"))
    path.write_text("node,rack\nn1,r1")
    assert [source({})["n1"]["rack"] for _ in range(2)] == ["r5", "r12"]
