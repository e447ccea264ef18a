"""A strict stand-in for `cupy.cuda.nccl`. Where the real one would hang, this fails."""

import ctypes as _ctypes
import threading as _threading

import numpy as _np

NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = "u1", "i4", "u4", "i8", "u8"
NCCL_FLOAT32, NCCL_FLOAT64, NCCL_SUM = "f4", "f8", "sum"
_in_group, _calls, _done = _threading.Lock(), {}, []


class NcclError(RuntimeError):
    pass


def _array(address, count, dtype):
    size = count * _np.dtype(dtype).itemsize
    return _np.frombuffer((_ctypes.c_char * size).from_address(address), dtype)


class NcclCommunicator:
    @staticmethod
    def initAll(devices):
        links = [NcclCommunicator() for _ in devices]
        for link in links:
            link._peers = links
        return links

    def _note(self, send, receive, count, dtype, how):
        assert _in_group.locked(), "one thread can drive several cards only in a group"
        arrays = _array(send, count, dtype), _array(receive, count, dtype)
        _calls.setdefault(self, []).append(((count, dtype, how), *arrays))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._note(sendbuf, recvbuf, count, datatype, op)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._note(sendbuff, recvbuff, count, datatype, root)


def groupStart():
    assert _in_group.acquire(blocking=False), "two groups at once may deadlock"


def groupEnd():
    try:
        for row in zip(*[_calls[link] for link in next(iter(_calls))._peers], strict=True):
            kinds, sources, targets = zip(*row, strict=True)
            ((_, _, how),) = set(kinds)
            result = sum(sources[1:], sources[0]) if how == NCCL_SUM else sources[how].copy()
            for target in targets:
                target[:] = result
            _done[:] = [how]
    finally:
        _calls.clear()
        _in_group.release()
