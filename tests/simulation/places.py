"""Which nodes a class, a disk and a PV admit. The sidecar's own code for that is on trial, so none of it is used."""


def class_allows(storage_class, labels):
    terms = storage_class.get("allowedTopologies")
    return not terms or any(
        all(labels.get(each["key"]) in each["values"] for each in term["matchLabelExpressions"]) for term in terms
    )


def disk_reaches(disk, labels):
    return any(place.items() <= labels.items() for place in disk.places)


def volume_admits(volume, labels):
    terms = volume["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms")
    return not terms or any(all(_holds(each, labels) for each in term["matchExpressions"]) for term in terms)


def _holds(expression, labels):
    value = labels.get(expression["key"])
    match expression["operator"]:
        case "In":
            return value in expression["values"]
        case "NotIn":
            return value not in expression["values"]
        case "Exists":
            return value is not None
    raise NotImplementedError(expression["operator"])
