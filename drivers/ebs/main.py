"""The command csi-ebs-driver."""

import argparse
import os
import sys
from importlib.util import find_spec

from provisioner.errors import UsageError

from ..server import Server, endpoint, serve

_DESCRIPTION = """\
The CSI Identity and Controller services for Amazon EBS, as ebs.csi.aws.com.
It has no Node service, so no pod can mount its volumes: in production, run
AWS's own driver. It is tested on moto, and has not been run against AWS.

It creates, deletes, lists, attaches and detaches volumes, and takes, lists and
restores snapshots. It does not clone, resize, modify or multi-attach them.
"""
_EPILOG = """\
Credentials and AWS_ENDPOINT_URL are read as by any AWS tool. The role needs the
use of any KMS key that a class names, and these ec2: actions: AttachVolume,
CreateSnapshot, CreateTags, CreateVolume, DeleteSnapshot, DeleteVolume,
DescribeAvailabilityZones, DescribeInstances, DescribeSnapshots,
DescribeVolumes and DetachVolume.

A class takes these parameters, in any letter case, and no others:

  type                 gp3 (the default), gp3a, gp2, io1, io2, io2a, st1, sc1
                       or standard
  iops                 refused outside the type's limits; the io types need
                       this or iopsPerGB
  iopsPerGB            in place of iops; capped at the type's limit
  allowAutoIOPSPerGBIncrease
                       raise a result of iopsPerGB that is too low, as always
                       happens for gp3 and gp3a
  throughput           in MiB/s, for gp3 and gp3a
  encrypted            if false, the account's default and the snapshot's
                       encryption still apply
  kmsKeyId             needs encrypted: "true"
  tagSpecification_N   a tag, as KEY=VALUE; snapshot classes take it too

A size is rounded up to whole GiB, to the type's minimum and to the snapshot's
size. The sidecar's --extra-create-metadata adds the tags
kubernetes.io/created-for/pvc/name, pvc/namespace and pv/name.

It ends on SIGTERM, and exits with 2 if it cannot start.
"""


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
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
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
