import pytest

from provisioner.csi.errors import CallFailed, go_spelling, redacted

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


def test_a_secret_is_taken_out_whole_though_it_begins_with_another_or_has_a_slash():
    assert redacted("login-and-more, login, a%2Fb%2Fc", ["login", "login-and-more", "a/b/c"]) == ", ".join(
        ["[secret]"] * 3
    )


@pytest.mark.parametrize("code", ["CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "ABORTED"])
def test_a_driver_may_still_be_at_work_after(code):
    assert not CallFailed("CreateVolume", code, "").final


def test_only_an_answer_to_a_call_that_was_sent_is_final():
    ways = ({}, {"answered": False}, {"sent": False})
    assert [CallFailed("CreateVolume", "INTERNAL", "", **way).final for way in ways] == [True, False, False]


def test_a_status_is_spelt_as_go_prints_it():
    assert [go_spelling(code) for code in ("OK", "CANCELLED", "NOT_FOUND")] == ["OK", "Canceled", "NotFound"]
