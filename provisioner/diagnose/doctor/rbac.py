"""What a service account may do, worked out from roles and bindings, so that it holds for files too."""

from provisioner.diagnose.snapshot.manifests import Permission, Role
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.kube.api.resources import Resource
from provisioner.kube.api.selectors import matches
from provisioner.kube.api.types import Reference


class Account:
    """`missing_roles` are bound to it but not in the snapshot. `bound` is whether any binding names it at all."""

    def __init__(self, snapshot: Snapshot, namespace: str, name: str) -> None:
        self._namespace, self._name, self._roles = namespace, name, snapshot.tables["ClusterRole"]
        self._granted: list[tuple[str, Permission]] = []  # With the namespace in which each holds, or "" for all.
        self.missing_roles: list[str] = []
        self.bound = False
        for binding in (*snapshot.tables["ClusterRoleBinding"].values(), *snapshot.tables["RoleBinding"].values()):
            wide = snapshot.tables["ClusterRoleBinding"].get(binding.metadata.name) is binding
            scope, role = "" if wide else binding.metadata.namespace, binding.role_ref
            if not any(self._is(subject, scope) for subject in binding.subjects):
                continue
            self.bound = True
            found = (
                snapshot.tables["Role"].get((scope, role.name)) if role.kind == "Role" else self._roles.get(role.name)
            )
            if found is None:
                self.missing_roles.append(f"{role.kind} {role.name}")
            else:
                self._granted += [(scope, rule) for rule in self._rules_of(found)]

    def _is(self, subject: Reference, scope: str) -> bool:
        match subject.kind:
            case "ServiceAccount":
                # kustomize and `kubectl apply -n` fill in a namespace that a manifest leaves out.
                return (subject.namespace or scope or self._namespace, subject.name) == (self._namespace, self._name)
            case "User":
                return subject.name == f"system:serviceaccount:{self._namespace}:{self._name}"
        groups = ("system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{self._namespace}")
        return subject.kind == "Group" and subject.name in groups

    def _rules_of(self, role: Role) -> list[Permission]:
        selectors = role.aggregation_rule.cluster_role_selectors
        parts = (part for part in self._roles.values() if any(matches(one, part.metadata.labels) for one in selectors))
        return [rule for part in (role, *parts) for rule in part.rules or ()]

    def may(self, verb: str, resource: Resource, namespace: str = "", name: str = "") -> bool:
        """Without a namespace: in all of them. Without a name: on any object."""
        group = resource.api_version.rpartition("/")[0]
        return any(
            scope in ("", namespace)
            and (not rule.resource_names or name in rule.resource_names)
            and {verb, "*"}.intersection(rule.verbs)
            and {group, "*"}.intersection(rule.api_groups)
            and {resource.plural, "*"}.intersection(rule.resources)
            for scope, rule in self._granted
        )
