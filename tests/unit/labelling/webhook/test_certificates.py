from datetime import UTC, datetime, timedelta

from provisioner.labelling.webhook.certificates import Issue, issue

NOW, DAYS_90 = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=90)


def test_a_stored_certificate_reads_back_and_is_due_after_two_thirds():
    made = issue(["a.b.svc", "::1"], NOW, DAYS_90)
    assert Issue.read(made.data) == made
    assert made.renewal == NOW + timedelta(days=60)
    assert made.covers(["0::1"])
    assert not made.covers(["other.b.svc"])


def test_a_secret_whose_parts_do_not_belong_together_counts_as_empty():
    one, other = (issue(["a"], NOW, DAYS_90).data for _ in range(2))
    for field in one:
        assert Issue.read(one | {field: other[field]}) is None
        assert Issue.read(one | {field: b""}) is None


def test_an_earlier_authority_stays_in_the_bundle_until_it_expires():
    first = issue(["a"], NOW, DAYS_90)
    second = issue(["a"], first.renewal, DAYS_90, [first])
    third = issue(["a"], second.renewal, DAYS_90, [second])
    assert second.authorities[1:] == first.authorities
    assert third.authorities[1:] == second.authorities[:1]
