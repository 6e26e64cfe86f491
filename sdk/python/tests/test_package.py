import inspect
import subprocess
import sys

from firebreak._async import runtime as asynchronous
from firebreak._sync import runtime as blocking


def test_the_two_runtimes_have_the_same_calls():
    def calls(holder, module):
        return {
            name: calls(value, module) if inspect.isclass(value) else [*inspect.signature(value).parameters]
            for name, value in vars(holder).items()
            if getattr(value, "__module__", None) == module and callable(value) and not name.startswith("_")
        }

    assert "Call" in calls(blocking, blocking.__name__)
    assert calls(asynchronous, asynchronous.__name__) == calls(blocking, blocking.__name__)


def test_it_takes_no_name_that_another_distribution_may_have():
    script = """
import sys, firebreak
from google.protobuf import descriptor_pb2, descriptor_pool
pool = descriptor_pool.Default()
assert not {"buf", "google.rpc", "inspect_ai"} & sys.modules.keys()
assert not pool.FindAllExtensions(descriptor_pb2.MethodOptions.DESCRIPTOR)
other = descriptor_pb2.FileDescriptorProto(name="buf/validate/validate.proto", package="buf.validate")
pool.AddSerializedFile(other.SerializeToString())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
