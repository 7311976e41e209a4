import pytest

from provisioner.csi.errors import redacted

PASSWORD = 'p&ss<"wö">\n'


@pytest.mark.parametrize(
    "quoted",
    [
        'p&ss<"wö">',
        r"p&ss<\"wö\">\n",
        r"p&ss<\"w\u00f6\">\n",
        r"p\u0026ss\u003c\"wö\"\u003e\n",
        "p%26ss%3C%22w%C3%B6%22%3E",
        "cCZzczwid8O2Ij4K",
    ],
    ids=["plain", "Go's %q", "JSON", "Go's JSON", "URL", "base64"],
)
def test_a_secret_is_taken_out_of_an_error_however_the_driver_quotes_it(quoted):
    assert redacted(f"login with {quoted} failed", [PASSWORD]) == "login with [secret] failed"


def test_values_too_short_to_be_secrets_leave_the_text_alone():
    assert redacted("no connection    b24=", ["on", "", "    "]) == "no connection    b24="
