"""Unchanged boto3: lists, uploads in parts, downloads, and asks who it is."""

import hashlib
import os
import sys

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

s3, key = boto3.client("s3"), sys.argv[1] + "/a b+c/ü.bin"
content = os.urandom(1 << 20) * 11
with open("/up", "wb") as file:
    file.write(content)
parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
s3.upload_file("/up", "kiln", key, Config=parts)
(listed,) = s3.list_objects_v2(Bucket="kiln", Prefix=sys.argv[1] + "/a b")["Contents"]
s3.download_file("kiln", key, "/down", Config=parts)
with open("/down", "rb") as file:
    same = hashlib.sha256(file.read()).digest() == hashlib.sha256(content).digest()
print(listed["Key"] == key, s3.head_object(Bucket="kiln", Key=key)["ETag"][-3:-1], same)

sts = boto3.client("sts")
print(sts.get_caller_identity()["Account"])
try:
    print(sts.get_session_token())
except ClientError as error:
    print(error)
