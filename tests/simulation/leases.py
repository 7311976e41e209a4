"""The journal's pages as other people see them, and what those people do to them."""

from provisioner.devcluster.objects import CSI
from tests.simulation.faults import trace
from tests.simulation.store import Refused


def is_page(lease):
    return "-journal-" in lease["metadata"]["name"]


def pages(world):
    return list(filter(is_page, world.store.all("leases")))


def limit_pages(world, refuses, status=None):
    """`refuses` is given a page that is about to be written, and whether it is new."""
    status = status or world.rng.choice((403, 422))

    def judge(plural, old, new):
        if plural == "leases" and is_page(new) and refuses(new, old is None):
            raise Refused(status, "refused by the cluster's policy")

    world.store.admission.append(judge)


def restore(world, backup):
    """As a backup tool does it: each Lease is a new object with the old content."""
    trace.info("The Leases are restored from a backup")
    for lease in world.store.all("leases"):
        world.store.delete("leases", lease["metadata"]["name"], CSI)
    for lease in backup:
        world.store.create("leases", lease, CSI)


def rewritten(page, old, new):
    """The page's annotations, with another text in place of `old`."""
    return {key: text.replace(old, new) for key, text in page["metadata"].get("annotations", {}).items()}


def edit(world, old, new, saved_pages=None):
    """Writes the pages back, as they are or as they were saved, with another text in place of `old`."""
    trace.info("Someone writes %s in place of %s in the pages", new, old)
    chosen = [page for page in saved_pages or pages(world) if old in str(page)]
    assert chosen, f"No page holds {old}"
    for page in chosen:
        patch = {"metadata": {"annotations": rewritten(page, old, new)}}
        world.store.patch("leases", page["metadata"]["name"], patch, CSI)
