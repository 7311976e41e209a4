"""The Identity and Controller services for Amazon EBS.

`csi-ebs-driver --help` has its permissions and its classes' parameters. The limits of each type are in parameters.py,
and the gRPC status of each EC2 error is in ec2.py. Lists cover the whole region, which is read again for each page.
"""
