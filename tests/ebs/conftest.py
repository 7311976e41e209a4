"""One moto server for the whole run. The `moto` fixture hands it to a test with nothing in it."""

import http.client
import os
import re
import subprocess
import sys
import time

import boto3
import pytest

REGION = "us-east-1"


class Moto:
    """`ec2` is a client of the server, and `env` a whole environment for a process that is to use it."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.region = REGION
        self.env = os.environ | {"AWS_ENDPOINT_URL": self.url, "AWS_DEFAULT_REGION": REGION}
        self.ec2 = self.session().client("ec2", endpoint_url=self.url)

    def session(self):
        return boto3.Session(aws_access_key_id="test", aws_secret_access_key="test", region_name=REGION)

    def volumes(self):
        return self.ec2.describe_volumes()["Volumes"]

    def run_instance(self, zone):
        reply = self.ec2.run_instances(
            ImageId="ami-12345678", MinCount=1, MaxCount=1, Placement={"AvailabilityZone": zone}
        )
        return reply["Instances"][0]["InstanceId"]

    def reset(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("POST", "/moto-api/reset")
        assert connection.getresponse().status == 200
        connection.close()


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    log = tmp_path_factory.mktemp("moto") / "log"
    # Loading moto's catalogue of images takes a second after each reset, and brings a thousand snapshots.
    env = os.environ | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    with log.open("w") as output:
        command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", "--port=0"]
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not (match := re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield Moto(int(match[1]))
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def moto(moto_server, monkeypatch):
    """This process, and any that it starts, finds the server through AWS_ENDPOINT_URL."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.url)
    moto_server.reset()
    return moto_server
