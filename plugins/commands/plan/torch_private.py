"""All that `plan` uses of torch's private names. Fake tensors have no public ones."""

from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves

FakeMode = FakeTensorMode
real_tensors = unset_fake_temporarily
leaves_of = tree_leaves


def is_fake_on_a_device(value: object) -> bool:
    return isinstance(value, FakeTensor) and value.fake_device.type != "meta"
