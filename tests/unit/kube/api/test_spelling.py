"""Quantities, names and paths."""

import random

import pytest

from provisioner.kube.api.names import is_dns_label, is_dns_subdomain, is_label_key, is_label_value, lease_name
from provisioner.kube.api.quantity import format_bytes, parse_bytes
from provisioner.kube.api.resources import CLASSES, SECRETS


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1Gi", 2**30),
        ("1.5Gi", 3 * 2**29),
        ("1G", 10**9),
        ("1k", 1000),
        ("1E", 10**18),
        ("1E3", 1000),
        ("12e-1", 2),
        ("1288490188800m", 1288490189),
        ("+.5Ki", 512),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_quantities_are_exact_and_round_up(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1K", "1 Gi", "1Gi\n", "1e9999", "1e3Ki", "9" * 5000])
def test_anything_else_is_no_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_bytes(text)


def test_a_size_survives_being_written_and_read():
    rng = random.Random(1)
    sizes = [0, *(rng.randrange(1, 5000) << rng.randrange(51) for _ in range(2000))]
    assert [parse_bytes(format_bytes(size)) for size in sizes] == sizes
    assert [format_bytes(size) for size in (1023, 1536 << 20, 1 << 40)] == ["1023", "1536Mi", "1Ti"]


@pytest.mark.parametrize(
    ("valid", "good", "bad"),
    [
        (is_dns_label, ["a", "0-a", "a" * 63], ["", "A", "a.b", "a-", "a\n", "a" * 64]),
        (is_dns_subdomain, ["a.b-c", "a" * 253], ["", "a..b", "a.-b", "a_b", "a" * 254]),
        (is_label_value, ["", "A_b.c", "a" * 63], ["_a", "a b", "é", "a" * 64]),
        (is_label_key, ["zone", "a.b/C_d"], ["", "/a", "a/", "A/b", "a/b/c"]),
    ],
)
def test_names_follow_kubernetes_rules(valid, good, bad):
    assert [text for text in good + bad if valid(text)] == good


def test_the_lease_has_the_go_sidecars_name():
    assert lease_name("ebs.csi.aws.com") == "ebs-csi-aws-com"


def test_users_text_is_one_step_of_a_path():
    assert CLASSES.path() == "/apis/storage.k8s.io/v1/storageclasses"
    assert SECRETS.path("../b?c#d", "..") == "/api/v1/namespaces/%2E%2E/secrets/..%2Fb%3Fc%23d"
