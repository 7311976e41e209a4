"""What a service account may do, worked out from roles and bindings, so that it holds for files too."""

from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.manifests import Binding, Permission, Role
from provisioner.kube.api.resources import Resource
from provisioner.kube.api.selectors import matches
from provisioner.kube.api.types import Reference


class Account:
    """`missing_roles` are bound to it but were not read. `bound` is whether any binding names it at all."""

    def __init__(self, state: ClusterState, namespace: str, name: str) -> None:
        self._namespace = namespace
        self._name = name
        self._roles = state.tables["Role"]
        self._cluster_roles = state.tables["ClusterRole"]
        self._granted: list[tuple[str, Permission]] = []  # With the namespace in which each holds, or "" for all.
        self.missing_roles: list[str] = []
        self.bound = False
        for binding in state.tables["ClusterRoleBinding"].values():
            self._add(binding, scope="")
        for binding in state.tables["RoleBinding"].values():
            self._add(binding, scope=binding.metadata.namespace)

    def _add(self, binding: Binding, scope: str) -> None:
        if not any(self._is(subject, scope) for subject in binding.subjects):
            return
        self.bound = True
        named = binding.role_ref
        role = self._roles.get((scope, named.name)) if named.kind == "Role" else self._cluster_roles.get(named.name)
        if role is None:
            self.missing_roles.append(f"{named.kind} {named.name}")
        else:
            self._granted += [(scope, rule) for rule in self._rules_of(role)]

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
        """Its own, and those of the ClusterRoles that it aggregates."""
        rules = list(role.rules or ())
        for part in self._cluster_roles.values():
            if any(matches(one, part.metadata.labels) for one in role.aggregation_rule.cluster_role_selectors):
                rules += part.rules or ()
        return rules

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
