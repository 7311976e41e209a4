"""The command csi-ebs-driver."""

import argparse
import os
import sys
from importlib.util import find_spec

from provisioner.errors import UsageError

from ..server import Server, endpoint, serve


def _driver(region: str | None) -> Server:
    if not find_spec("boto3"):
        raise UsageError("boto3 is not installed. Install the ebs extra: pip install 'csi-provisioner[ebs]'")
    import boto3
    from botocore.exceptions import BotoCoreError, NoRegionError

    from .driver import EbsDriver
    from .ec2 import Ec2

    try:
        return EbsDriver(Ec2(boto3.Session(region_name=region)))
    except NoRegionError:
        raise UsageError("No AWS region is set. Give --region, or set AWS_REGION.") from None
    except (BotoCoreError, ValueError) as error:
        raise UsageError(f"The AWS configuration is not usable: {error}") from None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="csi-ebs-driver",
        description="The CSI Identity and Controller services for Amazon EBS. It has no Node service.",
        epilog="Credentials and AWS_ENDPOINT_URL are read as by any AWS tool.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--endpoint", required=True, type=endpoint, metavar="unix://PATH", help="the socket to serve on"
    )
    # boto3 alone would not read AWS_REGION, which is what manifests set.
    parser.add_argument(
        "--region", default=os.environ.get("AWS_REGION"), help="default AWS_REGION, AWS_DEFAULT_REGION or the profile's"
    )
    args = parser.parse_args(argv)
    try:
        serve({args.endpoint: _driver(args.region or None)})
    except UsageError as error:
        print(f"csi-ebs-driver: {error}", file=sys.stderr)
        return 2
    return 0
