"""Sits between the EBS driver and moto, adds the client-token rules that moto lacks, and plays scripted answers."""

from collections import defaultdict, deque

from botocore.exceptions import ClientError, ReadTimeoutError


def ec2_error(code, message="scripted", status=400):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, "X"
    )


def refuse(*details, **more):
    def step(_):
        raise ec2_error(*details, **more)

    return step


def answer(proceed):
    return proceed()


def lose_reply(proceed):
    proceed()
    raise ReadTimeoutError(endpoint_url="moto")


def show_nothing(_):
    return {"Volumes": [], "Snapshots": []}


def in_state(state):
    def step(proceed):
        reply = proceed()
        for each in reply.get("Volumes", reply.get("Snapshots", [reply])):
            each["State"] = state
        return reply

    return step


class StrictEc2:
    """`script(operation, *steps)` has one step wrap each of the next calls; `always[operation]` wraps the rest."""

    def __init__(self, session):
        self.reset()
        outer = self

        class Intercepted:
            def _make_api_call(self, operation, arguments):
                return outer._call(super()._make_api_call, operation, arguments)

        session.events.register(
            "creating-client-class.ec2", lambda base_classes, **_: base_classes.insert(0, Intercepted)
        )

    def reset(self):
        self.calls = defaultdict(list)
        self.always = {}
        self._steps = defaultdict(deque)
        self._tokens = {}

    def script(self, operation, *steps):
        self._steps[operation].extend(steps)

    def _call(self, send, operation, arguments):
        self.calls[operation].append(dict(arguments))
        step = self._steps[operation].popleft() if self._steps[operation] else self.always.get(operation, answer)
        return step(
            lambda: self._create(send, arguments) if operation == "CreateVolume" else send(operation, arguments)
        )

    def _create(self, send, arguments):
        token = arguments["ClientToken"]
        if len(token) > 64 or not token.isascii():
            raise ec2_error("InvalidParameterValue", "A client token has at most 64 ASCII characters.")
        if token not in self._tokens:
            reply = send("CreateVolume", arguments)
            self._tokens[token] = dict(arguments), reply["VolumeId"]
            return reply
        first, volume_id = self._tokens[token]
        if first != arguments:
            raise ec2_error("IdempotentParameterMismatch", "The parameters differ.")
        for volume in send("DescribeVolumes", {"Filters": [{"Name": "volume-id", "Values": [volume_id]}]})["Volumes"]:
            return volume
        raise ec2_error("IdempotentParameterMismatch", "The token's resource is already deleted.")
