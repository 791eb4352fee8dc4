"""Tensors of every sort, for the tests on the CPU, the simulated device and the GPU."""

import torch

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


class Marked(torch.Tensor):
    pass


def random_tensor(dtype, shape):
    return (torch.rand(shape) * (2 if dtype is torch.bool else 100)).floor().to(dtype)


def awkward_tensors():
    parts = [torch.rand(2, 3), torch.rand(4, 3)]
    return {
        "sparse": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "nested": torch.nested.nested_tensor(parts),
        "jagged": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "subclass": torch.rand(3).as_subclass(Marked),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.rand(3, 1).expand(3, 4),
        "strided": torch.rand(6, 4)[1::2, 1],
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(2.5),
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "negated": torch.rand(3, dtype=torch.complex64).conj().imag,
        "requires_grad": torch.rand(3, requires_grad=True),
    }


def dense(tensor):
    return (torch.cat(tensor.unbind()) if tensor.is_nested else tensor.to_dense()).cpu()


def assert_packed_like_ordinary(sources, moved):
    for source, tensor in zip(sources, moved, strict=True):
        assert tensor.dtype is source.dtype and torch.equal(tensor.cpu(), source)
        assert tensor.data_ptr() % 16 == 0 and not tensor._is_view()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    versions = [tensor._version for tensor in moved[1:]]
    moved[0].resize_(5000).zero_()
    assert [tensor._version for tensor in moved[1:]] == versions
    assert all(torch.equal(a.cpu(), b) for a, b in zip(moved[1:], sources[1:]))
