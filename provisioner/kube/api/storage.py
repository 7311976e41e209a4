"""CSIDriver, CSIStorageCapacity and VolumeAttributesClass."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from provisioner.kube.api.quantity import Quantity, check_size, size_of
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import Object, Slim


class DriverSpec(Slim, frozen=True):
    storage_capacity: bool = False
    attach_required: bool = True
    volume_lifecycle_modes: tuple[str, ...] = ()  # None at all means Persistent.
    prevent_pod_scheduling_if_missing: bool = False


class CSIDriver(Object, frozen=True):
    spec: DriverSpec = DriverSpec()


class Capacity(Object, frozen=True, omit_defaults=True):
    """Complete: it has every field that a client may write, so it can be written back."""

    storage_class_name: str = ""
    node_topology: Selector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None

    def __post_init__(self) -> None:
        check_size(self.capacity, "capacity")
        check_size(self.maximum_volume_size, "maximumVolumeSize")

    @property
    def largest(self) -> int:
        return size_of(self.capacity if self.maximum_volume_size is None else self.maximum_volume_size)


class AttributesClass(Object, frozen=True):
    driver_name: str = ""
    parameters: dict[str, str] = {}
